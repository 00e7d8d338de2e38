"""RMS norms as one kernel on a GPU. Their slow twins, the models' own, make a dozen passes over float32 copies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from vlm_grpo.families.layers import NormForm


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


FORWARDS: dict[NormForm, Callable[..., Tensor]] = {
    "plain": _plain,
    "offset": _offset,
    "optional": _optional,
    "gated": _gated,
}
