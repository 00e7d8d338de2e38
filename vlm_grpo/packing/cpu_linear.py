"""Linear layers in float32 on an AMD processor, where PyTorch's default, MKL, has half the speed of its oneDNN."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.packing.forwards import swapped_forward

IS_FASTER = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
LEAST_WEIGHTS = 100_000  # a smaller layer gains less than the call costs


def fast_cpu_linear(model: nn.Module) -> AbstractContextManager[int]:
    """Within the block. On any other device, and in any other precision, it does nothing."""
    applies = IS_FASTER and not torch.is_autocast_enabled("cpu")
    linear = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.weight.is_cpu] if applies else []
    layers = [each for each in linear if each.weight.dtype == torch.float32 and each.weight.numel() >= LEAST_WEIGHTS]
    return swapped_forward(layers, lambda layer, x: _Linear.apply(x, layer.weight, layer.bias))


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.numel():  # oneDNN takes no empty product
        return nn.functional.linear(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            _product(grad, weight.T) if needed[0] else None,
            _product(rows.T, x.flatten(0, -2).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )
