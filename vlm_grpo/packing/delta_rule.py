"""The gated delta rule over segments of unequal length: flash-linear-attention on a GPU, or plain PyTorch.

A rule takes queries, keys, values, log decays and betas, each [T, H, ...], then the segments' lengths and their initial
states. Queries and keys may have fewer heads than the rest. It returns the outputs and the final states.
"""

import logging
import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.families.layers import torch_delta_rule
from vlm_grpo.packing.kernels import difference

Rule = Callable[..., tuple[Tensor, Tensor]]
Sizes = tuple[int, int, int, int]  # the key heads, the value heads, and the sizes of a key and of a value
CHUNK = 64  # the PyTorch rule pads every row to whole chunks of this many tokens
OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

# On an H100, flash-linear-attention prefers TileLang, which vLLM installs and which needs a C++ compiler. That works
# around a fault of Triton before 3.7.1, and torch 2.13 has 3.7.1. It is set here so that padded rows get it too.
os.environ.setdefault("FLA_TILELANG", "0")

logger = logging.getLogger(__name__)


def repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With a query and a key for each value head."""
    if (repeats := value.size(1) // key.size(1)) > 1:
        query, key = query.repeat_interleave(repeats, 1), key.repeat_interleave(repeats, 1)
    return query, key, value


def padded_rule(rule: Callable[..., Any], *inputs: Any) -> tuple[Tensor, Tensor]:
    """`rule` knows nothing of segments, so each gets a row. With beta and log decay 0, padding changes no state."""
    *tensors, lengths, initial = inputs
    segments = [tensor.split(lengths) for tensor in (*repeat_heads(*tensors[:3]), *tensors[3:])]
    outputs: dict[int, Tensor] = {}
    states: dict[int, Tensor] = {}
    for batch in _alike(lengths):
        rows = [pad_sequence([parts[number] for number in batch], batch_first=True) for parts in segments]
        if rows[0].size(1) == 0:  # prompts of one token
            rows = [row.new_zeros(len(row), 1, *row.shape[2:]) for row in rows]
        output, final = rule(*rows, initial_state=None if initial is None else initial[batch], **OPTIONS)
        outputs |= {number: row[: lengths[number]] for number, row in zip(batch, output, strict=True)}
        states |= dict(zip(batch, final, strict=True))
    order = range(len(lengths))
    return torch.cat([outputs[number] for number in order]), torch.stack([states[number] for number in order])


def _alike(lengths: tuple[int, ...]) -> list[list[int]]:
    """Batches of segments, in which none is padded by more than a quarter of its chunks."""
    chunks = [-(-length // CHUNK) for length in lengths]
    batches: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -chunks[number]):
        if not batches or 4 * chunks[batches[-1][0]] > 5 * chunks[number]:
            batches.append([])
        batches[-1].append(number)
    return batches


def varlen_rule(kernel: Callable[..., Any], fallback: Rule, *inputs: Any) -> tuple[Tensor, Tensor]:
    """All segments in one launch."""
    *tensors, lengths, initial = inputs
    if 0 in lengths:
        return fallback(*inputs)
    bounds, on_host = _bounds(lengths, tensors[0].device)
    rows = (tensor[None] for tensor in tensors)
    output, final = kernel(*rows, initial_state=initial, cu_seqlens=bounds, cu_seqlens_cpu=on_host, **OPTIONS)
    return output[0], final


@lru_cache(maxsize=4)  # every layer asks for the same ones, and the kernel caches its own work by their identity
def _bounds(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    bounds = torch.tensor([0, *accumulate(lengths)])
    return bounds.to(device), bounds


def rule_for(net: Any, device: torch.device, dtype: torch.dtype) -> Rule:
    sizes = net.num_k_heads, net.num_v_heads, net.head_k_dim, net.head_v_dim
    return _choose(torch_delta_rule(net), device, dtype, sizes)


@cache
def _choose(in_torch: Callable[..., Any], device: torch.device, dtype: torch.dtype, sizes: Sizes) -> Rule:
    slow = partial(padded_rule, in_torch)
    if device.type != "cuda":
        return slow
    fast = partial(varlen_rule, _fla_kernel, slow)
    missing = "it is not installed: pip install flash-linear-attention"
    fault = rule_disagreement(fast, slow, device, dtype, sizes) if find_spec("fla") else missing
    if fault:
        logger.warning("flash-linear-attention cannot be used (%s). The delta rule runs in PyTorch, far slower.", fault)
    return slow if fault else fast


def _fla_kernel(*tensors: Tensor, **options: Any) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*tensors, **options)


def rule_disagreement(fast: Rule, slow: Rule, device: torch.device, dtype: torch.dtype, sizes: Sizes) -> str | None:
    """Two prefixes, then completions that start from their states, so the gradient must pass through a state."""
    (key_heads, heads, key_size, value_size), prefixes, completions = sizes, (150, 2), (70, 1, 9)

    def forked(rule: Rule, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        tensors = (query, key, value, logsigmoid(decay.float() + 4), beta.sigmoid())
        first, second = zip(*(tensor.split([sum(prefixes), sum(completions)]) for tensor in tensors), strict=True)
        output, states = rule(*first, prefixes, None)
        return torch.cat([output, rule(*second, completions, states[[0, 0, 1]])[0]])

    tokens = sum(prefixes + completions)
    shapes = [*[(tokens, key_heads, key_size)] * 2, (tokens, heads, value_size), *[(tokens, heads)] * 2]
    return difference(partial(forked, fast), partial(forked, slow), shapes, device, dtype)
