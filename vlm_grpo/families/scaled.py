"""Models whose own processor cuts an image into tiles or patches. The pixel limits scale the image before that."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_grpo.families.base import DEFAULT_MAX_PIXELS, Family
from vlm_grpo.records import Example, Span

PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


class ScaledVision(Family):
    has_tower = takes_features = True
    counts_exactly = False
    tower_inputs: tuple[str, ...] = ("pixel_values",)  # what the model takes of the image processor's outputs
    processor_options: dict[str, Any] = {}  # what the whole processor would pass to the image processor
    splits_features = False  # the model wants one tensor of features per image, not one for all

    def tower(self, model: PreTrainedModel) -> list[nn.Module]:
        """All that stands beside the language model: the encoder, the projector, and any weight of their own."""
        decoder, head = model.get_decoder(), model.get_output_embeddings()
        parent = next(module for module in model.modules() if decoder in module.children())
        loose = list(parent.parameters(recurse=False))
        beside = [module for module in parent.children() if module not in (decoder, head)]
        return [*beside, nn.ParameterList(loose)] if loose else beside

    def image_features(self, model: PreTrainedModel, span: Span) -> Tensor:
        output = model.base_model.get_image_features(**self.image_inputs([span], model.device), return_dict=True)
        return torch.cat(list(output.pooler_output))[None]

    def _tower_output(self, features: Tensor) -> SimpleNamespace:
        return SimpleNamespace(pooler_output=(features[0],) if self.splits_features else features)

    def _limit_pixels(self, min_pixels: int | None, max_pixels: int | None) -> None:
        self.min_pixels = min_pixels or 1
        self.max_pixels = max_pixels or max(DEFAULT_MAX_PIXELS, self.min_pixels)

    def _image_tokens(self, sizes: list[tuple[int, int]]) -> int:
        scaled = [self._target_size(*size)[::-1] for size in sizes]
        return sum(self.processor._get_num_multimodal_tokens(image_sizes=scaled).num_image_tokens)

    def _resize(self, image: Image.Image) -> Image.Image:
        return image.resize(self._target_size(*image.size))

    def _target_size(self, width: int, height: int) -> tuple[int, int]:
        scale = math.sqrt(min(max(width * height, self.min_pixels), self.max_pixels) / (width * height))
        return max(1, int(width * scale)), max(1, int(height * scale))

    def _expand(self, example: Example, text: str, images: list[Image.Image]) -> tuple[list[int], dict[str, Tensor]]:
        processed = self.processor.image_processor(images=[images], return_tensors="pt", **self.processor_options)
        ids = self._expanded_ids(example, text, processed, len(images))
        return ids, {name: processed[name] for name in self.tower_inputs}

    def _join_vision(self, spans: Sequence[Span]) -> dict[str, Tensor]:
        names = [name for name in spans[0].vision if name not in PER_TOKEN]
        return {name: _pad_and_join([span.vision[name] for span in spans]) for name in names}


def _pad_and_join(tensors: list[Tensor]) -> Tensor:
    """Join along the first axis, padding the others with zeros as processors do for a batch."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = [tensor.new_zeros(len(tensor), *shape) for tensor in tensors]
    for target, tensor in zip(padded, tensors, strict=True):
        target[tuple(slice(size) for size in tensor.shape)] = tensor
    return torch.cat(padded)
