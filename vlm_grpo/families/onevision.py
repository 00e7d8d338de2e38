"""LLaVA-OneVision: a lone image becomes a grid of tiles that follows its size, and each of several becomes one tile."""

from vlm_grpo.families.base import Family
from vlm_grpo.records import Example


class OneVision(Family):
    tower_inputs = ("pixel_values", "image_sizes", "batch_num_images")
    splits_features = True
    vllm_takes_several_images = False  # it cuts each into a grid

    def _image_tokens(self, example: Example) -> int:
        count = len(example.images)
        return super()._image_tokens(example) if count == 1 else count * self.processor.num_image_tokens
