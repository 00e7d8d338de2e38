"""Flash attention over segments of unequal length, with its log-sum-exp, on a GPU and on a CPU.

Both kernels are PyTorch's own. Tensors are [tokens, H, D], keys and values may have fewer heads than queries, and the
log-sum-exp is [H, tokens]. Segment i of the queries attends to segment i of the keys. `forward` returns the output
and the log-sum-exp. `backward` may be given those of a softmax over more keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

Forward = Callable[..., Tensor]

_cpu_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cpu_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
TOLERANCE = 0.03  # of a tensor's norm: far above bf16's rounding, and far below a wrong mask


@dataclass(frozen=True)
class Segments:
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    causal: bool
    scale: float
    window: int | None = None  # for causal attention on a GPU: the keys that a query sees, its own included


class VarlenFlash:
    """FlashAttention-2's variable-length kernel: all segments in one launch."""

    def __init__(self, ops: Any = torch.ops.aten) -> None:
        self.ops = ops

    def forward(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        bounds = _bounds(segments, query.device)
        output, lse, *_ = self.ops._flash_attention_forward(
            query, key, value, *bounds, 0.0, segments.causal, False, **_options(segments)
        )
        return output, lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor, Tensor]:
        tensors = [tensor.contiguous() for tensor in (grad, query, key, value, output, lse)]
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device), torch.empty(0, device=query.device)
        return self.ops._flash_attention_backward(
            *tensors, *_bounds(segments, query.device), 0.0, segments.causal, *no_dropout, **_options(segments)
        )


def _options(segments: Segments) -> dict[str, Any]:
    """Where a segment has more keys than queries, the kernel takes the queries for those of the last keys."""
    window = {} if segments.window is None else {"window_size_left": segments.window - 1, "window_size_right": 0}
    return {"scale": segments.scale, **window}


@lru_cache(maxsize=16)  # every layer asks for the same ones, and each is a copy to the GPU
def _bounds(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    query_ends, key_ends = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (segments.query_lengths, segments.key_lengths)
    )
    # The longest length is an upper bound. Given 1, the kernel takes a path for decoding, with its heads regrouped.
    return query_ends, key_ends, max(2, *segments.query_lengths), max(segments.key_lengths)


class CpuFlash:
    """The CPU's flash kernel, a segment at a time."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        output = query.new_empty(query.shape)
        lse = query.new_empty(query.size(1), len(query), dtype=torch.promote_types(query.dtype, torch.float32))
        for rows, columns in zip(_slices(segments.query_lengths), _slices(segments.key_lengths), strict=True):
            inputs = batched(query[rows], key[columns], value[columns])
            part, part_lse = _cpu_forward(*inputs, 0.0, segments.causal, scale=segments.scale)
            output[rows], lse[:, rows] = part[0].transpose(0, 1), part_lse[0]
        return output, lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor, Tensor]:
        grads = query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)
        for rows, columns in zip(_slices(segments.query_lengths), _slices(segments.key_lengths), strict=True):
            inputs = batched(grad[rows], query[rows], key[columns], value[columns], output[rows])
            parts = _cpu_backward(*inputs, lse[None, :, rows], 0.0, segments.causal, scale=segments.scale)
            for target, where, part in zip(grads, (rows, columns, columns), parts, strict=True):
                target[where] = part[0].transpose(0, 1)
        return grads


Kernel = VarlenFlash | CpuFlash


def _slices(lengths: Sequence[int]) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *accumulate(lengths)])]


def batched(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def difference(
    fast: Forward, slow: Forward, shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype
) -> str | None:
    """Run both forwards and backwards on random inputs of these shapes, and say what is wrong with `fast`."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    # The first call can come from inside a checkpointed layer, which must not record these tensors as its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        inputs = [random(shape).requires_grad_() for shape in shapes]
        output = slow(*inputs)
        grad = random(output.shape).to(output.dtype)
        wanted = output, *torch.autograd.grad(output, inputs, grad)
        try:
            output = fast(*inputs)
            found = output, *torch.autograd.grad(output, inputs, grad)
        except Exception as error:  # a Triton kernel can fail in its compiler, with errors of any type
            return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        errors = [(a.float() - b).norm() / b.float().norm() for a, b in zip(found, wanted, strict=True)]
        worst = torch.stack(errors).max().item()
    return None if worst < TOLERANCE else f"it differs from plain PyTorch by {worst:.0%}"
