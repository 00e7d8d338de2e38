"""Attention over a packed row, with one copy of each prompt's keys and values.

A completion's softmax runs over two sets of keys, its prefix's and its own. Each set gets one flash call, and the two
results are merged by their log-sum-exps. Given the merged output and log-sum-exp, each call's backward is exact.
"""

import logging
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from vlm_grpo.packing.kernels import CpuFlash, Kernel, Segments, VarlenFlash, batched, difference
from vlm_grpo.packing.layout import PackedLayout, Spans

logger = logging.getLogger(__name__)

Kept = list[tuple[Tensor, Tensor]]
"""Where a checkpointed layer leaves its output and log-sum-exp, and takes them from when it runs again."""

LARGEST_HEAD = 256  # that the GPU's flash kernel takes
TRIAL_ROWS = {
    "a packed row": PackedLayout((37, 150), ((5, 140), (1, 66, 9))),
    "segments of one token": PackedLayout((1, 20), ((1,), (1,))),
}
TRIAL_WINDOWS = (64, 1, 150, 4)


def ragged_sdpa() -> AbstractContextManager[Any]:
    """SDPA without cuDNN, which keeps a graph in host memory for every shape that it meets, a tower's included."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    scale: float,
    dropout: float = 0.0,
    kept: Kept | None = None,
) -> Tensor:
    """Keys and values are [T, H, D]. So are the queries and the result, or they leave out the prefixes."""
    kernel = kernel_for(query.device, query.dtype, query.size(-1))
    if kernel is None or dropout or 0 in layout.prefix_lengths:
        return attend_sdpa(query, key, value, layout, scale, dropout)
    return MergedAttention.apply(query, key, value, layout, scale, kernel, kept)


class MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: PackedLayout,
        scale: float,
        kernel: Kernel,
        kept: Kept | None,
    ) -> Tensor:
        prefix, skipped = layout.prefix_tokens, len(key) - len(query)
        own_lengths = layout.row_lengths if skipped else layout.prefix_lengths + layout.row_lengths
        own = Segments(own_lengths, own_lengths, True, scale)
        shared = Segments(tuple(map(sum, layout.completion_lengths)), layout.prefix_lengths, False, scale)
        ctx.plan = kernel, own, shared, prefix, skipped
        if kept:
            output, lse = kept.pop()
            ctx.save_for_backward(query, key, value, output, lse)
            return output
        output, lse = kernel.forward(query, key[skipped:], value[skipped:], own)
        if layout.row_lengths:
            readers = slice(prefix - skipped, None)
            shared_output, shared_lse = kernel.forward(query[readers], key[:prefix], value[:prefix], shared)
            weight = torch.sigmoid(shared_lse - lse[:, readers]).T[..., None]  # the prefix's share of the softmax
            output[readers] = torch.lerp(output[readers].to(weight.dtype), shared_output.to(weight.dtype), weight)
            lse[:, readers] = torch.logaddexp(lse[:, readers], shared_lse)
        if kept is not None:
            kept.append((output.detach(), lse))
        ctx.save_for_backward(query, key, value, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, output, lse = ctx.saved_tensors
        kernel, own, shared, prefix, skipped = ctx.plan
        readers = slice(prefix - skipped, None)
        grad_query, *own_grads = kernel.backward(grad, query, key[skipped:], value[skipped:], output, lse, own)
        more_query, *prefix_grads = kernel.backward(
            grad[readers], query[readers], key[:prefix], value[:prefix], output[readers], lse[:, readers], shared
        )
        grad_query[readers] += more_query
        for number, prefix_grad in enumerate(prefix_grads):
            if skipped:
                own_grads[number] = torch.cat([prefix_grad, own_grads[number]])
            else:
                own_grads[number][:prefix] += prefix_grad
        return grad_query, *own_grads, None, None, None, None


def attend_sdpa(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, scale: float, dropout: float = 0.0
) -> Tensor:
    """The portable twin of `MergedAttention`: one SDPA call a segment, on a copy of its prefix's keys."""
    repeats, pieces = query.size(1) // key.size(1), len(layout.prefix_lengths)
    lengths = [*layout.prefix_lengths, *layout.row_lengths]
    keys, values = (tensor.repeat_interleave(repeats, dim=1).split(lengths) for tensor in (key, value))
    seen = [[piece] for piece in range(pieces)] + [[owner, pieces + row] for row, owner in enumerate(layout.owners)]
    first = 0 if len(query) == len(key) else pieces
    outputs = []
    with ragged_sdpa():
        for queries, segments in zip(query.split(lengths[first:]), seen[first:], strict=True):
            if len(queries):
                seen_keys, seen_values = (torch.cat([parts[n] for n in segments]) for parts in (keys, values))
                mask = causal_lower_right(len(queries), len(seen_keys))
                outputs.append(_sdpa(queries, seen_keys, seen_values, mask, scale, dropout))
    return torch.cat(outputs)


class SegmentedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, kernel: Kernel) -> Tensor:
        output, lse = kernel.forward(query, key, value, segments)
        ctx.plan = kernel, segments
        ctx.save_for_backward(query, key, value, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        kernel, segments = ctx.plan
        return *kernel.backward(grad, *ctx.saved_tensors, segments), None, None


def attend_masked(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, dropout: float = 0.0, images: tuple[Spans, ...] = ()
) -> Tensor:
    """The portable twin of `SegmentedAttention`: one SDPA call per segment."""
    if (repeats := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    parts = query.split(segments.query_lengths), key.split(segments.key_lengths), value.split(segments.key_lengths)
    outputs = []
    with ragged_sdpa():
        for number, (queries, keys, values) in enumerate(zip(*parts, strict=True)):
            if len(queries):
                whole = images[number] if images else ()
                mask = _mask(queries, keys, segments.window, whole) if segments.causal else None
                outputs.append(_sdpa(queries, keys, values, mask, segments.scale, dropout))
    return torch.cat(outputs)


def _mask(query: Tensor, key: Tensor, window: int | None, images: Spans) -> Tensor:
    """The queries are those of the last keys."""
    before = len(key) - len(query)
    mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril_(before)
    for start, end in images:
        mask[start:end, before + start : before + end] = True
    return mask if window is None else mask.triu_(before - window + 1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    query, key, value = batched(query, key, value)
    return scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)[0].transpose(0, 1)


@cache
def kernel_for(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel | None:
    """The flash kernel for this device, or None where there is none that agrees with SDPA."""
    if device.type == "cpu":
        return CpuFlash()
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16) or head_size > LARGEST_HEAD:
        return None
    kernel = VarlenFlash()
    if fault := disagreement(kernel, device, dtype, head_size):
        logger.warning("Flash attention cannot be used on %s (%s). Using SDPA, which is slower.", device, fault)
    return None if fault else kernel


def disagreement(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Try a kernel in every form that training uses, forwards and backwards, and say what is wrong with it."""
    scale = head_size**-0.5
    for form, layout in TRIAL_ROWS.items():
        tokens = layout.prefix_tokens + sum(layout.row_lengths)
        fast = partial(lambda layout, *inputs: MergedAttention.apply(*inputs, layout, scale, kernel, None), layout)
        for place, skipped in (("", 0), (" in the last layer", layout.prefix_tokens)):
            shapes = [(tokens - skipped, 4, head_size), *[(tokens, 2, head_size)] * 2]
            if fault := difference(fast, partial(attend_sdpa, layout=layout, scale=scale), shapes, device, dtype):
                return f"{fault} on {form}{place}"
    windows = Segments(TRIAL_WINDOWS, TRIAL_WINDOWS, False, scale)
    fault = segments_disagreement(kernel, windows, device, dtype, head_size)
    return fault and f"{fault} on a vision tower's windows"


def segments_disagreement(
    kernel: Kernel, segments: Segments, device: torch.device, dtype: torch.dtype, head_size: int
) -> str | None:
    key_heads = 2 if segments.causal else 4  # a vision encoder's are not grouped
    shapes = [(sum(segments.query_lengths), 4, head_size), *[(sum(segments.key_lengths), key_heads, head_size)] * 2]
    slow = partial(attend_masked, segments=segments)
    return difference(lambda *inputs: SegmentedAttention.apply(*inputs, segments, kernel), slow, shapes, device, dtype)
