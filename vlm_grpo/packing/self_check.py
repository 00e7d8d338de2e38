"""Trying a GPU kernel against its portable twin before it is trusted."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TOLERANCE = 0.03  # of a tensor's norm: far above bf16's rounding, and far below a wrong mask


def difference(
    fast: Callable[..., Tensor],
    slow: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
    twin: str = "SDPA",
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
    return None if worst < TOLERANCE else f"it differs from {twin} by {worst:.0%}"
