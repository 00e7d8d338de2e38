"""A vision tower's attention as one call per block. Transformers' own makes one per image or window."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from vlm_grpo.families import Family
from vlm_grpo.packing.hooks import swapped_attention
from vlm_grpo.packing.kernels import Segments
from vlm_grpo.packing.windows import attend_segments

NAME = "segmented_flash"  # Transformers passes the segments' bounds only to an attention with "flash" in its name


@contextmanager
def segmented_tower(model: Any, family: Family) -> Iterator[None]:
    """A backward pass belongs inside the block. A tower that has a flash attention already keeps it."""
    config: Any = family.tower(model)[0].config if family.tower_takes_segments else None
    if config is None or "flash" in config._attn_implementation:
        yield
        return
    with swapped_attention(config, NAME):
        yield


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    scaling: float,
    dropout: float,
    **_: object,
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return attend_segments(query, key, value, _segments(cu_seq_lens_q, scaling), dropout)[None], None


@lru_cache(maxsize=2)  # the blocks share two tensors, for images and for windows, and reading one waits for the GPU
def _segments(bounds: Tensor, scale: float) -> Segments:
    lengths = tuple(bounds.diff().tolist())
    return Segments(lengths, lengths, False, scale)


AttentionInterface.register(NAME, _attention)
