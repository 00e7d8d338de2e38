"""What the delta nets remember of each row that is being decoded."""

from typing import Any

import torch
from torch import Tensor

from vlm_grpo.packing.delta_net import convolve, grouped_heads
from vlm_grpo.packing.delta_rule import repeat_heads


class DeltaStates:
    """The B live rows are in the order that `GroupCache` keeps them in."""

    def __init__(self) -> None:
        self.inputs: dict[int, Tensor] = {}  # by layer, the convolution's last inputs, [B, lead-in, W]
        self.states: dict[int, Tensor] = {}  # [B, H, K, V]

    def decode(self, net: Any, projections: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """One step of the rule for one new token per live row."""
        layer = net.layer_idx
        inputs = torch.cat([self.inputs[layer].to(projections.dtype), projections[:, None]], 1)
        self.inputs[layer] = inputs[:, 1:]
        heads = repeat_heads(*grouped_heads(net, convolve(net, inputs)[:, 0]))
        query, key, value = (tensor.float()[:, :, None] for tensor in heads)
        query, key = (tensor * (tensor.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for tensor in (query, key))
        with torch.autocast(projections.device.type, enabled=False):
            state = self.states[layer].mul_(log_decay.exp()[..., None, None])
            state.addcmul_(key.mT, (value - key @ state) * beta[..., None, None])
            return (query @ state * net.head_k_dim**-0.5)[:, :, 0].to(projections.dtype)

    def keep(self, places: Tensor) -> None:
        """A finished row's place is left out, and that of a row which forks is repeated."""
        for kept in (self.inputs, self.states):
            for layer, rows in kept.items():
                kept[layer] = rows[places]

    def add(self, layer: int, inputs: Tensor, states: Tensor) -> None:
        for kept, new in ((self.inputs, inputs), (self.states, states)):
            kept[layer] = torch.cat([kept.get(layer, new[:0]), new])
