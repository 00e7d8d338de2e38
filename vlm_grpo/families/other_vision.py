"""Any other vision-language model, through its own processor and on padded rows."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.families.base import PER_TOKEN, Expanded, Family, Shown
from vlm_grpo.families.template import SEAM
from vlm_grpo.records import Example, Prompt

FEW_IMAGES = 4  # so many are preprocessed without counting their tokens first


class OtherVision(Family):
    takes_features = False

    def why_not_packable(self) -> str:
        return f"packing is not known to be exact for {self.config.model_type}"

    def _image_tokens(self, example: Example) -> int:
        """Only the processor knows, so it is given blanks for ever more of the images until they pass the limit."""
        tokens, count = 0, FEW_IMAGES
        while count < len(example.images) and self.max_prompt_length and tokens <= self.max_prompt_length:
            blanks = [Image.new("RGB", self._target_size(*image.size)) for image in example.images[:count]]
            ids = self._shown_alone(example, blanks)[0]
            tokens, count = self.visual_tokens(ids), 2 * count
        return tokens

    def _expand(self, example: Example, text: str, shown: Shown, **options: bool) -> Expanded:
        # The processor tokenises the text whole, so a zero-width space stands where the seam was.
        text = text.replace(SEAM, "\u200b")
        processed = dict(self.processor(text=[text], images=[shown], add_special_tokens=False, return_tensors="pt"))
        processed.pop("attention_mask", None)
        return processed.pop("input_ids")[0].tolist(), processed

    def _row_inputs(self, prompts: Sequence[Prompt], input_ids: Tensor) -> dict[str, Tensor]:
        """The processor's own token types for a prompt. After it, they mark the images of tools' replies."""
        names = {name for prompt in prompts for span in prompt.spans for name in span.vision.keys() & PER_TOKEN}
        inputs = {name: torch.isin(input_ids, input_ids.new_tensor(self.banned_ids)).long() for name in names}
        for row, prompt in enumerate(prompts):
            for name in prompt.vision.keys() & PER_TOKEN:
                inputs[name][row, : prompt.vision[name].size(1)] = prompt.vision[name][0]
        return inputs
