"""Attention over a packed row in a layer that has a sliding window, or that sees each image whole."""

import logging
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from vlm_grpo.packing.attention import SegmentedAttention, attend, attend_masked, kernel_for, segments_disagreement
from vlm_grpo.packing.kernels import Kernel, Segments, VarlenFlash
from vlm_grpo.packing.layout import PackedLayout, Spans

TRIAL = Segments((150, 1, 3, 70), (150, 20, 7, 89), True, scale=1.0, window=20)

logger = logging.getLogger(__name__)


def is_plain(layout: PackedLayout, window: int | None, whole_images: bool) -> bool:
    """Whether such a layer treats this row as any causal layer would."""
    has_images = any(layout.images) or any(layout.row_images)
    return (window is None or layout.longest <= window) and not (whole_images and has_images)


def attend_limited(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    scale: float,
    dropout: float,
    window: int | None,
    whole_images: bool,
) -> Tensor:
    """As `attend`. Each completion gets the last `window - 1` keys of its prefix in front of its own."""
    prefix, skipped = layout.prefix_tokens, len(key) - len(query)
    own, readers = query.split([prefix - skipped, len(key) - prefix])
    outputs = []
    if len(own):
        segments = Segments(layout.prefix_lengths, layout.prefix_lengths, True, scale, window)
        images = layout.images if whole_images and any(layout.images) else ()
        outputs.append(attend_segments(own, key[:prefix], value[:prefix], segments, dropout, images))
    images = layout.row_images if whole_images and any(layout.row_images) else ()
    if len(readers) and is_plain(layout, window, False) and not images:
        outputs.append(attend(readers, key, value, layout, scale, dropout))
    elif len(readers):
        seen, key_lengths = _seen_by_completions(layout, window or layout.longest, query.device)
        segments = Segments(layout.row_lengths, key_lengths, True, scale, window)
        outputs.append(attend_segments(readers, key[seen], value[seen], segments, dropout, images))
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
