"""InternVL: each image becomes square tiles and a thumbnail, of a fixed number of tokens each."""

from vlm_grpo.families.base import Family


class InternVL(Family):
    counts_exactly = True
    processor_options = {"crop_to_patches": True}

    def _limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        """The processor chooses tiles by an image's shape, however small it is, so the limits bound their number."""
        super()._limit_pixels(min_pixels, max_pixels)
        processor = self.processor.image_processor
        tile = processor.size["height"] * processor.size["width"]
        processor.crop_to_patches = True  # the whole processor always asks for that, and vLLM reads it from here
        if max_pixels:
            processor.max_patches = max(1, max_pixels // tile)
        if min_pixels:
            processor.min_patches = min(-(-min_pixels // tile), processor.max_patches)
