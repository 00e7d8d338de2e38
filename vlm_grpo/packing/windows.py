"""Attention over a packed row in a layer that has a sliding window, or that sees each image whole."""

import logging
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from vlm_grpo.families.layers import Layer
from vlm_grpo.packing.attention import (
    Kept,
    SegmentedAttention,
    attend,
    attend_masked,
    kernel_for,
    segments_disagreement,
)
from vlm_grpo.packing.kernels import Kernel, Segments, VarlenFlash
from vlm_grpo.packing.layout import PackedLayout, Spans

TRIAL = Segments((150, 1, 3, 70), (150, 20, 7, 89), True, scale=1.0, window=20)

logger = logging.getLogger(__name__)


def attend_in(
    layer: Layer,
    layout: PackedLayout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    dropout: float = 0.0,
    kept: Kept | None = None,
) -> Tensor:
    """As `attend`, in any layer. A completion gets the last `window - 1` keys of its prefix before its own."""
    window, is_within_window = layer.window, layer.window is None or layout.longest <= layer.window
    images = layout.images if layer.whole_images and any(layout.images) else ()
    row_images = layout.row_images if layer.whole_images and any(layout.row_images) else ()
    if is_within_window and not images and not row_images:
        return attend(query, key, value, layout, scale, dropout, kept)
    prefix, skipped = layout.prefix_tokens, len(key) - len(query)
    own, readers = query.split([prefix - skipped, len(key) - prefix])
    outputs = []
    if len(own):
        segments = Segments(layout.prefix_lengths, layout.prefix_lengths, True, scale, window)
        outputs.append(attend_segments(own, key[:prefix], value[:prefix], segments, dropout, images))
    if len(readers) and is_within_window and not row_images:
        outputs.append(attend(readers, key, value, layout, scale, dropout))
    elif len(readers):
        seen, key_lengths = _seen_by_completions(layout, window or layout.longest, query.device)
        segments = Segments(layout.row_lengths, key_lengths, True, scale, window)
        outputs.append(attend_segments(readers, key[seen], value[seen], segments, dropout, row_images))
    return torch.cat(outputs)


@lru_cache(maxsize=2)  # every layer asks for the same ones
def _seen_by_completions(layout: PackedLayout, window: int, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    ends = accumulate(layout.prefix_lengths)
    tails = [torch.arange(end - min(n, window - 1), end) for n, end in zip(layout.prefix_lengths, ends, strict=True)]
    rows = (layout.prefix_tokens + torch.arange(sum(layout.row_lengths))).split(layout.row_lengths)
    seen = [torch.cat([tails[owner], row]) for owner, row in zip(layout.owners, rows, strict=True)]
    return torch.cat(seen).to(device), tuple(map(len, seen))


def attend_segments(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, dropout: float, images: tuple[Spans, ...] = ()
) -> Tensor:
    """Each segment's queries are those of its last keys, and its `images` are counted from its first query."""
    kernel = (window_kernel_for if segments.causal else kernel_for)(query.device, query.dtype, query.size(-1))
    if kernel is None or dropout or images or 0 in segments.query_lengths:
        return attend_masked(query, key, value, segments, dropout, images)
    return SegmentedAttention.apply(query, key, value, segments, kernel)


@cache
def window_kernel_for(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel | None:
    """Only the GPU's flash kernel takes a window."""
    kernel = kernel_for(device, dtype, head_size)
    if not isinstance(kernel, VarlenFlash):
        return None
    if fault := segments_disagreement(kernel, replace(TRIAL, scale=head_size**-0.5), device, dtype, head_size):
        logger.warning("Flash attention cannot slide a window on %s (%s). Using SDPA, which is slower.", device, fault)
    return None if fault else kernel
