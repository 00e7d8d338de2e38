"""Our own `forward` for a model's RMS norms and gated MLPs. Their slow twins are the models' own.

A norm is one kernel on a GPU, where the model's makes a dozen passes over float32 copies.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu
from transformers.activations import SiLUActivation

from vlm_grpo.families.layers import NormForm
from vlm_grpo.packing.kernels import Forward

TENSORS_SAVED = 2


@contextmanager
def swapped_forward(modules: Iterable[nn.Module], forward: Forward, always: bool = False) -> Iterator[int]:
    """Yields how many were swapped. Unless `always`, a `forward` that a user or a library has replaced is kept."""
    before = {module: vars(module).get("forward") for module in modules if always or "forward" not in vars(module)}
    for module in before:
        module.forward = MethodType(forward, module)
    try:
        yield len(before)
    finally:
        for module, replaced in before.items():
            del module.forward
            if replaced is not None:
                module.forward = replaced


def _fused(hidden: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """In the wider of the two dtypes. PyTorch does not fuse unequal ones, and autocast would widen both to float32."""
    if weight is not None:
        dtype = torch.promote_types(hidden.dtype, weight.dtype)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        return rms_norm(hidden, hidden.shape[-1:], weight, eps)


def _plain(norm: Any, hidden_states: Tensor) -> Tensor:
    return _fused(hidden_states, norm.weight, norm.variance_epsilon)


def _offset(norm: Any, hidden_states: Tensor) -> Tensor:
    """The sum stays in float32: 16 bits would round away any weight below 0.004."""
    return _fused(hidden_states, 1 + norm.weight.float(), norm.eps).to(hidden_states.dtype)


def _optional(norm: Any, hidden_states: Tensor) -> Tensor:
    return _fused(hidden_states, norm.weight if norm.with_scale else None, norm.eps).to(hidden_states.dtype)


def _gated(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    """The gate stays in float32, as in the model's own. In 16 bits its gradient is a little less accurate."""
    return (_plain(norm, hidden_states) * silu(gate.float())).to(hidden_states.dtype)


NORM_FORWARDS: dict[NormForm, Forward] = {"plain": _plain, "offset": _offset, "optional": _optional, "gated": _gated}


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up. Its backward pass holds four tensors of the inner width at once, where autograd holds six."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        del up  # in a checkpointed layer, this is the last reference to it
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu(gate).mul_(grad)


def is_swiglu(mlp: nn.Module) -> bool:
    return hasattr(mlp, "gate_proj") and isinstance(getattr(mlp, "act_fn", None), SiLUActivation)


def lean_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    """The projections are still called as modules, so ZeRO-3 gathers their weights and LoRA applies."""
    return mlp.down_proj(SwiGLU.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))
