"""How a Transformers model is made to run a packed row: its attention is swapped for the length of a block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family
from vlm_grpo.families.layers import Layer, layers_of, norms_of, window_of
from vlm_grpo.packing.attention import Kept
from vlm_grpo.packing.delta_net import own_recurrence, run_packed
from vlm_grpo.packing.forwards import NORM_FORWARDS, TENSORS_SAVED, is_swiglu, lean_mlp, swapped_forward
from vlm_grpo.packing.kernels import Segments
from vlm_grpo.packing.layout import PackedLayout
from vlm_grpo.packing.windows import attend_in, attend_segments

NAME = "shared_prompt"  # with "flash" in it, Transformers would prepare inputs for its own flash kernels
TOWER_NAME = "segmented_flash"  # Transformers passes the segments' bounds only to an attention with "flash" in its name
# Keywords of the model's own call, which reach the attention and mean nothing to it.
PASSED_THROUGH = {"position_ids", "use_cache", "return_dict", "logits_to_keep", "output_router_logits"}

Attender = Callable[[int, Tensor, Tensor, Tensor, float, float], Tensor]
"""(layer, query, key, value, scale, dropout) -> output, all [T, H, D]. The model takes it as its `attender` keyword."""


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attender: Attender,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = {name for name, given in others.items() if given is not None} - PASSED_THROUGH
    unknown |= {"sliding_window"} if sliding_window != window_of(module.config, module.layer_idx) else set()
    unknown |= set() if attention_mask is None else {"attention_mask"}
    if unknown:
        raise ConfigError(
            f"{type(module).__name__} asks its attention for {', '.join(sorted(unknown))}, which the shared prompt "
            "does not implement. Pass --share_prompt false."
        )
    # Under autocast the rotary embedding leaves queries and keys in float32, and the values in half precision.
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return attender(module.layer_idx, query, key, value, scaling, dropout)[None], None


def _tower_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    scaling: float,
    dropout: float,
    **_: object,
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return attend_segments(query, key, value, _segments(cu_seq_lens_q, scaling), dropout)[None], None


@lru_cache(maxsize=2)  # the blocks share two tensors, for images and for windows, and reading one waits for the GPU
def _segments(bounds: Tensor, scale: float) -> Segments:
    lengths = tuple(bounds.diff().tolist())
    return Segments(lengths, lengths, False, scale)


AttentionInterface.register(NAME, _attention)
AttentionInterface.register(TOWER_NAME, _tower_attention)


def own_attention(model: Any) -> AbstractContextManager[None]:
    """Within the block, the language model's attention is the `attender` that each call passes. The tower's stays."""
    return swapped_attention(model.get_decoder().config, NAME)


def segmented_tower(model: Any, family: Family) -> AbstractContextManager[None]:
    """The tower attends once per layer, not once per image or window. A backward pass belongs inside the block."""
    config: Any = family.tower(model)[0].config if family.tower_takes_segments else None
    keeps_its_own = config is None or "flash" in config._attn_implementation
    return nullcontext() if keeps_its_own else swapped_attention(config, TOWER_NAME)


@contextmanager
def swapped_attention(config: Any, name: str) -> Iterator[None]:
    before = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


@contextmanager
def shared_prompt(
    model: Any,
    layout: PackedLayout,
    layers: Sequence[Layer] = (),
    whole_last_layer: bool = False,
    scored: Tensor | None = None,
) -> Iterator[Attender]:
    """Within the block, the model runs `layout` and returns hidden states for the completions alone, or `scored`.

    Checkpointed layers run again in the backward pass, so that belongs in the block too.
    """
    prefix, layers = layout.prefix_tokens, layers or layers_of(model)
    last = layers[-1]
    # Nothing reads what the last layer makes of a prefix or a reply, so there it needs keys and values only.
    skipping = [last.block.mlp, *([last.attention.q_proj, last.attention.o_proj] if last.attention else [])]

    def drop_unscored(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0][:, prefix:] if scored is None else inputs[0].index_select(1, scored), *inputs[1:]

    def restore_unscored(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if scored is None:
            return nn.functional.pad(output, (0, 0, prefix, 0))
        return output.new_zeros(1, prefix + sum(layout.row_lengths), output.size(2)).index_copy(1, scored, output)

    def attender(number: int, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        skipped = prefix if layers[number] is last and not whole_last_layer else 0
        queries = query[skipped:] if skipped else query
        output = attend_in(layers[number], layout, queries, key, value, scale, dropout, kept.get(number))
        return nn.functional.pad(output, (0, 0, 0, 0, skipped, 0)) if skipped else output

    with (
        own_attention(model),
        own_recurrence(layers, lambda net, mixed, decay, beta: run_packed(net, mixed, decay, beta, layout)[0]),
        _less_recomputation(layers) as kept,
        ExitStack() as hooks,
    ):
        for form, modules in norms_of(model).items():
            hooks.enter_context(swapped_forward(modules, NORM_FORWARDS[form]))
        for module in [] if whole_last_layer else skipping:
            hooks.enter_context(module.register_forward_pre_hook(drop_unscored))
            hooks.enter_context(module.register_forward_hook(restore_unscored))
        hooks.enter_context(model.get_decoder().norm.register_forward_pre_hook(drop_unscored))
        yield attender


@contextmanager
def _less_recomputation(layers: Sequence[Layer]) -> Iterator[dict[int, Kept]]:
    """Make the MLPs lean, and spend what that saves on keeping attention results for the backward pass.

    Yields a place for the result of each checkpointed layer that the saving pays for, so the peak does not rise.
    """
    mlps = [layer.block.mlp for layer in layers]
    with swapped_forward(filter(is_swiglu, mlps), lean_mlp) as lean:
        pays = lean == len(layers) and torch.is_grad_enabled()
        saved = TENSORS_SAVED * mlps[0].gate_proj.out_features if pays else 0
        kept: dict[int, Kept] = {}
        for number, layer in reversed(list(enumerate(layers))):
            if saved > 0 and layer.attention and layer.block.gradient_checkpointing and layer.block.training:
                saved -= layer.attention.o_proj.in_features
                kept |= {number: []} if saved >= 0 else {}
        yield kept
