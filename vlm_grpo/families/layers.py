"""What each layer of a language model is made of, as far as the shared prompt must know."""

import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# The language models whose shared pass is tested against stock TRL, alone or inside a vision model.
PACKABLE = {
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "glm4", "glm4v_text", "gemma3_text", "gemma4_text"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# What an RMS norm multiplies by: its weight, 1 + weight, a weight that it may lack, or its weight and silu(gate).
NormForm = Literal["plain", "offset", "optional", "gated"]
NORMS: dict[NormForm, set[str]] = {
    "plain": {
        *("LlamaRMSNorm", "MistralRMSNorm", "MixtralRMSNorm", "Glm4RMSNorm", "Glm4vRMSNorm", "Qwen2RMSNorm"),
        *("Qwen2VLRMSNorm", "Qwen2_5_VLRMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm", "Qwen3VLTextRMSNorm"),
        *("Qwen3VLMoeTextRMSNorm", "InternVLVisionRMSNorm"),
    },
    "offset": {"Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"},
    "optional": {"Gemma4RMSNorm"},
    "gated": {"Qwen3_5RMSNormGated", "Qwen3_5MoeRMSNormGated"},
}


@dataclass(frozen=True)
class Layer:
    block: Any  # the decoder layer, which has an `mlp`
    attention: Any = None  # it has either this or a delta net
    window: int | None = None  # the keys that a token sees, its own included
    whole_images: bool = False  # the tokens of one image see each other in both directions
    delta_net: Any = None


def layer_kinds(text_config: PreTrainedConfig) -> list[str]:
    plain = SLIDING if getattr(text_config, "sliding_window", None) else FULL
    return getattr(text_config, "layer_types", None) or [plain] * text_config.num_hidden_layers


def window_of(text_config: PreTrainedConfig, layer: int) -> int | None:
    return text_config.sliding_window if layer_kinds(text_config)[layer] == SLIDING else None


def layers_of(model: PreTrainedModel, whole_image_kinds: Collection[str] = ()) -> list[Layer]:
    decoder = model.get_decoder()
    config = decoder.config
    return [
        Layer(block, delta_net=block.linear_attn)
        if kind == LINEAR
        else Layer(block, block.self_attn, window_of(config, number), kind in whole_image_kinds)
        for number, (block, kind) in enumerate(zip(decoder.layers, layer_kinds(config), strict=True))
    ]


def norms_of(model: nn.Module) -> dict[NormForm, list[nn.Module]]:
    """The vision encoder's too. A class of the same name from other code may compute something else."""
    own = [module for module in model.modules() if type(module).__module__.startswith("transformers.models.")]
    return {form: [module for module in own if type(module).__name__ in names] for form, names in NORMS.items()}


def why_not_packable(text_config: PreTrainedConfig) -> str | None:
    if text_config.model_type not in PACKABLE:
        return f"packing is not known to be exact for {text_config.model_type}"
    if unknown := sorted(set(layer_kinds(text_config)) - {FULL, SLIDING, LINEAR}):
        return f"it has {', '.join(unknown)} layers"
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is not causal"
    return None


def torch_delta_rule(delta_net: nn.Module) -> Callable[..., Any]:
    """Transformers' chunked rule in plain PyTorch. Its public name means a GPU kernel wherever one is installed."""
    return inspect.unwrap(sys.modules[type(delta_net).__module__].torch_chunk_gated_delta_rule)
