"""A model's sizes. They come from its config and the shapes of its parameters, so it needs no weights."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
import transformers
from peft import LoraConfig, PeftConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GradientCheckpointingLayer, PreTrainedConfig
from transformers.modeling_utils import set_zero3_state

from vlm_grpo.errors import ConfigError
from vlm_grpo.families.adapters import why_merged
from vlm_grpo.families.pretrained import load_config
from vlm_grpo.packing.forwards import is_swiglu

LORA_RANK = 16  # of the adapter that a plan suggests
Adapter: TypeAlias = PeftConfig | None


@dataclass(frozen=True)
class DeltaNets:
    """The layers that keep a state of a fixed size in place of a cache, as three in four of Qwen3.5's do."""

    layers: int
    heads: int
    key_size: int
    value_size: int
    projected: int  # the width of the queries, keys and values together

    @property
    def state(self) -> int:
        """The values of one sequence's state in one layer."""
        return self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Stack:
    """The repeated layers of the language model or of the vision encoder."""

    depth: int
    width: int
    inner: int  # the MLP's width, over the experts that one token uses
    queries: int  # heads × head size
    keys: int  # key-value heads × head size
    heads: int
    key_heads: int
    norms: int  # of the layer's width
    gated: bool  # the MLP has a gate
    lean: bool  # packing/forwards.py can run it
    parameters: int  # of one layer
    delta_nets: DeltaNets | None
    routed: int  # the experts that one token uses
    idle: int  # of one layer's parameters, those in the experts that a token does not use

    def splits_over(self, devices: int) -> bool:
        """vLLM divides the heads among an engine's devices, and repeats the key-value heads if there are too few."""
        return self.heads % devices == 0 and (self.key_heads % devices == 0 or devices % self.key_heads == 0)


@dataclass(frozen=True)
class ModelSize:
    """The fields count parameters, not bytes."""

    parameters: int  # without an adapter
    trainable: int  # with an adapter
    adapter: int  # LoRA's matrices, and its copies of the modules that it trains whole
    tower: int  # all that lies between the pixels and the language model
    trainable_tower: int
    head: int  # the output layer, which is as large as the embedding
    trains_head: bool
    tied: bool  # the output layer is the embedding
    text: Stack
    vision: Stack | None
    patches_per_token: int  # the vision encoder's tokens for each image token of the prompt
    pixels_per_patch: int  # the values of a patch, over colours and frames
    context: int  # the most positions
    why_merged: str | None  # why vLLM cannot take an adapter as it is
    config: PreTrainedConfig = field(compare=False, repr=False)

    @property
    def vocabulary(self) -> int:
        return self.head // self.text.width

    @property
    def attention_layers(self) -> int:
        return self.text.depth - (self.text.delta_nets.layers if self.text.delta_nets else 0)

    @property
    def frozen(self) -> int:
        return self.parameters + self.adapter - self.trainable

    @property
    def linear(self) -> int:
        """What quantisation applies to: all but the embedding and the output layer."""
        return self.parameters - self.head * (1 if self.tied else 2)

    def cache_per_token(self, value_bytes: int) -> int:
        return 2 * self.attention_layers * self.text.keys * value_bytes

    def state_per_sequence(self, value_bytes: int) -> int:
        """The delta nets' states, in float32, and the last three inputs of their convolutions."""
        nets = self.text.delta_nets
        return nets.layers * (4 * nets.state + 3 * nets.projected * value_bytes) if nets else 0

    def with_frozen_tower(self) -> "ModelSize":
        return replace(self, trainable=self.trainable - self.trainable_tower, trainable_tower=0)

    @cached_property
    def with_lora(self) -> "ModelSize":
        """With an adapter on every linear layer but the output layer."""
        lora = LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        is_remote = not type(self.config).__module__.startswith("transformers.")  # and so it is trusted already
        adapted = size_of(model_from_config(self.config, is_remote, lora))
        return adapted if self.trainable_tower else adapted.with_frozen_tower()


def empty_model(
    name_or_path: str, peft_config: Adapter = None, trust_remote_code: bool = False, revision: str | None = None
) -> Any:
    """The model on the meta device, where parameters have shapes and no values."""
    config = load_config(name_or_path, trust_remote_code, revision)
    try:
        return model_from_config(config, trust_remote_code, peft_config)
    except ValueError as error:
        remedy = " Name the layers with --lora_target_modules, such as all-linear." if peft_config else ""
        raise ConfigError(f"Cannot build the model {name_or_path!r}: {str(error).splitlines()[0]}{remedy}") from error


def model_from_config(config: PreTrainedConfig, trust_remote_code: bool, peft_config: Adapter = None) -> Any:
    config = copy.deepcopy(config)  # building a model writes to its config
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"), set_zero3_state():  # or ZeRO-3 would allocate and shard real parameters
        model = architecture(config) if architecture else auto.from_config(config, trust_remote_code=trust_remote_code)
        model.float()  # however it will be loaded
        return get_peft_model(model, copy.deepcopy(peft_config)) if peft_config else model


def size_of(model: Any) -> ModelSize:
    """Of an empty model or a loaded one, with or without an adapter, whole or sharded."""
    has_adapter = hasattr(model, "peft_config")
    policy = model.get_base_model() if hasattr(model, "get_base_model") else model
    config, decoder, output = policy.config, policy.get_decoder(), policy.get_output_embeddings()
    everything, head = set(policy.parameters()), set(output.parameters())
    vision = getattr(config, "vision_config", None)
    tower = everything - set(decoder.parameters()) - head if vision else set()
    trainable = {weight for weight in everything if weight.requires_grad}
    adapter = _count(trainable) if has_adapter else 0
    text = config.get_text_config()
    return ModelSize(
        parameters=_count(everything) - adapter,
        trainable=_count(trainable),
        adapter=adapter,
        tower=_count(tower),
        trainable_tower=_count(tower & trainable),
        head=_count([output.weight]),
        trains_head=output.weight.requires_grad,
        tied=output.weight is policy.get_input_embeddings().weight,
        text=_stack(text, decoder.modules()),
        vision=_stack(vision, policy.get_encoder("image").modules()) if vision else None,
        patches_per_token=_patches_per_token(config, vision),
        pixels_per_patch=3 * (_first(vision, "temporal_patch_size") or 1) * (_first(vision, "patch_size") or 0) ** 2,
        context=_first(text, "max_position_embeddings") or 4096,
        why_merged=why_merged(model),
        config=config,
    )


def _stack(config: PreTrainedConfig, modules: Iterable[nn.Module]) -> Stack:
    """`modules` are all those of that half of the model."""
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    depth, width = _first(config, "num_hidden_layers", "depth") or 1, _first(config, "embed_dim", "hidden_size")
    heads = _first(config, "num_attention_heads", "num_heads") or 1
    head_size, key_heads = _first(config, "head_dim") or width // heads, _first(config, "num_key_value_heads") or heads
    dense = _first(config, "intermediate_size") or width * (_first(config, "mlp_ratio") or 4)
    expert = _first(config, "moe_intermediate_size") or dense
    experts = _first(config, "num_experts", "num_local_experts")
    routed = _first(config, "num_experts_per_tok", "top_k_experts") if experts else 0
    shared = dense if getattr(config, "enable_moe_block", False) else _first(config, "shared_expert_intermediate_size")
    return Stack(
        depth=depth,
        width=width,
        inner=routed * expert + shared if routed else dense,
        queries=heads * head_size,
        keys=key_heads * head_size,
        heads=heads,
        key_heads=key_heads,
        norms=max(2, sum("norm" in name for layer in layers[:1] for name, _ in layer.named_children())),
        gated=any("gate" in name for layer in layers[:1] for name, _ in layer.named_parameters()),
        lean=bool(layers) and all(is_swiglu(getattr(layer, "mlp", layer)) for layer in layers),
        parameters=_count({weight for layer in layers for weight in layer.parameters()}) // depth,
        delta_nets=_delta_nets(config),
        routed=routed,
        idle=3 * width * expert * (experts - routed),
    )


def _patches_per_token(config: PreTrainedConfig, vision: PreTrainedConfig | None) -> int:
    """Each family has its own name for how many patches it merges along a side."""
    if tokens := _first(config, "mm_tokens_per_image"):
        return (_first(vision, "image_size") // _first(vision, "patch_size")) ** 2 // tokens
    side = _first(vision, "spatial_merge_size", "pooling_kernel_size") or _first(config, "scale_factor")
    return (side or round(1 / getattr(config, "downsample_ratio", 1))) ** 2


def _delta_nets(config: PreTrainedConfig) -> DeltaNets | None:
    layers = list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    heads, key_heads = _first(config, "linear_num_value_heads"), _first(config, "linear_num_key_heads")
    key_size, value_size = _first(config, "linear_key_head_dim"), _first(config, "linear_value_head_dim")
    projected = 2 * key_heads * key_size + heads * value_size
    return DeltaNets(layers, heads, key_size, value_size, projected) if layers and heads else None


def _first(config: Any, *names: str) -> int:
    """The first of these sizes that the config has, or 0. Of a size that differs by layer or by axis, the largest."""
    for name in names:
        by_layer = name in (getattr(config, "per_layer_attributes", None) or ())
        value = [getattr(layer, name) for layer in config.per_layer_config] if by_layer else getattr(config, name, None)
        values = value if isinstance(value, list | tuple) else [value]
        if size := max((int(each) for each in values if isinstance(each, int | float)), default=0):
            return size
    return 0


def _count(weights: Iterable[Any]) -> int:
    """A ZeRO-3 shard knows its whole size, and a 4-bit tensor its shape before packing."""
    total = 0
    for weight in weights:
        shape = getattr(getattr(weight, "quant_state", None), "shape", None)
        total += shape.numel() if shape else getattr(weight, "ds_numel", weight.numel())
    return total
