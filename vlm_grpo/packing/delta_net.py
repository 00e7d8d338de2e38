"""Gated delta nets over a packed row. Each completion starts from its prefix's state and last inputs.

H is the number of value heads here, K and V are the sizes of a key and a value, and W is the width of all three
projections together.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad, softplus
from transformers.activations import ACT2FN

from vlm_grpo.families.layers import Layer
from vlm_grpo.packing.delta_rule import rule_for
from vlm_grpo.packing.forwards import swapped_forward
from vlm_grpo.packing.layout import PackedLayout

Recurrence = Callable[[Any, Tensor, Tensor, Tensor], Tensor]
"""(delta net, projections [T, W], log decay [T, H], beta [T, H]) -> [T, H, V]."""


def own_recurrence(layers: Sequence[Layer], recurrence: Recurrence) -> AbstractContextManager[int]:
    """Within the block, `recurrence` is all that carries anything from token to token in a delta net."""
    nets = [layer.delta_net for layer in layers if layer.delta_net]
    # Even over a `forward` that a library has replaced, which would let one completion see another.
    return swapped_forward(nets, partial(_forward, recurrence), always=True)


def _forward(recurrence: Recurrence, net: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    hidden = hidden_states[0]
    log_decay = -net.A_log.float().exp() * softplus(net.in_proj_a(hidden).float() + net.dt_bias)
    output = recurrence(net, net.in_proj_qkv(hidden), log_decay, net.in_proj_b(hidden).sigmoid())
    gate = net.in_proj_z(hidden).view(-1, net.head_v_dim)
    return net.out_proj(net.norm(output.reshape(gate.shape), gate).view(1, len(hidden), -1))


def run_packed(
    net: Any, projections: Tensor, log_decay: Tensor, beta: Tensor, layout: PackedLayout
) -> tuple[Tensor, Tensor]:
    """The outputs, and each prefix's final state, [N, H, K, V]."""
    spaced, own, owners = _spaced_row(layout, net.conv_kernel_size - 1, projections.device)
    convolved = convolve(net, pad(projections, (0, 0, 0, 1)).index_select(0, spaced)[None])[0].index_select(0, own)
    tensors = (*grouped_heads(net, convolved), log_decay, beta)
    sizes = [layout.prefix_tokens, sum(layout.row_lengths)]
    prefixes, completions = zip(*(tensor.split(sizes) for tensor in tensors), strict=True)
    rule = rule_for(net, convolved.device, convolved.dtype)
    output, states = rule(*prefixes, layout.prefix_lengths, None)
    if layout.row_lengths:  # autograd sums the completions' gradients into their prefix's state
        output = torch.cat([output, rule(*completions, layout.row_lengths, states[owners])[0]])
    return output, states


def convolve(net: Any, inputs: Tensor) -> Tensor:
    """[B, L, W] to [B, L - lead-in, W]: the causal convolution, for inputs that begin with their lead-in."""
    weight = net.conv1d.weight[:, :, None]
    picture = inputs[:, None].permute(0, 3, 1, 2).to(weight.dtype)  # channels last: `conv1d` would copy to transpose
    return conv2d(picture, weight, net.conv1d.bias, groups=len(weight))[:, :, 0].mT.to(inputs.dtype)


def grouped_heads(net: Any, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[T, W] to queries and keys, [T, key heads, K], and values, [T, H, V]."""
    query, key, value = ACT2FN[net.activation](convolved).split([net.key_dim, net.key_dim, net.value_dim], -1)
    query, key = (tensor.unflatten(1, (net.num_k_heads, -1)) for tensor in (query, key))
    return query, key, value.unflatten(1, (net.num_v_heads, -1))


@lru_cache(maxsize=2)  # every layer asks for the same ones
def _spaced_row(layout: PackedLayout, lead: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The row with a lead-in before each segment, as places in it; where its tokens are once convolved; the owners."""
    lengths, ends = layout.prefix_lengths + layout.row_lengths, torch.tensor([0, *accumulate(layout.prefix_lengths)])
    tails = ends[1:, None] + torch.arange(-lead, 0)  # [N, lead], each prefix's last tokens
    tails = tails.masked_fill(tails < ends[:-1, None], sum(lengths))  # before a prefix, the zeros past the row
    leads = [*torch.full_like(tails, sum(lengths)), *tails[list(layout.owners)]]
    segments = torch.arange(sum(lengths)).split(lengths)
    spaced = torch.cat([part for pair in zip(leads, segments, strict=True) for part in pair])
    own = torch.cat([segment + lead * number for number, segment in enumerate(segments)])
    return spaced.to(device), own.to(device), torch.tensor(layout.owners, device=device)
