"""A LoRA adapter's folder, which stands for its base model with the adapter applied."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_grpo.errors import ConfigError
from vlm_grpo.families.stored import BASE_DIGEST, stored_digest

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SAMPLE = 16_384  # entries of each weight on which rounding is measured
LOST_SHARE = 0.1  # of the changed entries, from which rounding is worth a warning
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that an engine can make room for
# vLLM's LoRA is tested on these. In other vision encoders, and on videos, it skips layers or miscounts tokens.
VLLM_ADAPTS_ENCODER = {"qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3", "smolvlm"}
VLLM_ADAPTS = VLLM_ADAPTS_ENCODER | {"gemma3", "gemma4", "internvl", "glm4v"}
VLLM_ADAPTS |= {"llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "gemma3_text", "gemma4_text"}

logger = logging.getLogger(__name__)


def adapter_config(name_or_path: str) -> dict[str, Any] | None:
    """None unless this is an adapter's folder."""
    path = Path(name_or_path, CONFIG)
    if not path.is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}. Copy the adapter's folder again.") from error
    if not isinstance(config, dict) or not config.get("base_model_name_or_path"):
        raise ConfigError(f"{path} does not name a model. Set its base_model_name_or_path.")
    return config


def base_of(name_or_path: str, revision: str | None = None) -> tuple[str, str | None]:
    """The name and revision of an adapter's base model. Any other model is its own base."""
    config = adapter_config(name_or_path) or {}
    return config.get("base_model_name_or_path", name_or_path), revision or config.get("revision")


def attach(base: PreTrainedModel, folder: str, revision: str | None = None, **options: Any) -> PeftModel:
    """By default PEFT only warns of weights that do not fit, and leaves those layers as they were."""
    if not any(Path(folder, name).is_file() for name in WEIGHTS):  # PEFT would look for the folder's name on the Hub
        raise ConfigError(f"{folder} has no {WEIGHTS[0]}. Copy the adapter's folder again.")
    recorded = Path(folder, BASE_DIGEST)
    if recorded.is_file() and stored_digest(*base_of(folder, revision)) not in (None, recorded.read_text().strip()):
        raise other_base(folder, base.name_or_path)
    try:
        model = PeftModel.from_pretrained(base, folder, torch_device="cpu", strict_adapter_check="error", **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ConfigError(
            f"Cannot apply the adapter in {folder} to {base.name_or_path}: {error!s:.300}. Check "
            f"base_model_name_or_path in its {CONFIG}, and that its files are complete."
        ) from error
    if model.active_peft_config.is_prompt_learning:
        raise ConfigError(f"{folder} holds a tuned prompt, which is not supported. Give a LoRA adapter or a model.")
    return model


def other_base(folder: str, base: str) -> ConfigError:
    return ConfigError(
        f"The adapter in {folder} was trained on other weights than {base} now has. Put that model back, or give its "
        f"place as base_model_name_or_path in {CONFIG}. To use this one all the same, copy the adapter_* files to a "
        "new folder."
    )


def active_layers(model: nn.Module) -> dict[str, tuple[LoraLayer, str]]:
    """By its name in the plain model, each layer that a LoRA adapter changes, with that adapter's name."""
    plain = model.get_base_model() if isinstance(model, PeftModel) else model
    layers = ((name, layer) for name, layer in plain.named_modules() if isinstance(layer, LoraLayer))
    return {name: (layer, each) for name, layer in layers for each in layer.active_adapters if each in layer.r}


def adapts_encoder(model: PreTrainedModel) -> bool:
    decoder = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return any(layer not in decoder for layer, _ in active_layers(model).values())


def why_merged(
    model: PreTrainedModel, float32_on_gpu: bool = False, model_impl: str = "vllm", videos: bool = False
) -> str | None:
    """Why vLLM cannot apply this model's adapter itself, or None if it can. The model may be on the meta device."""
    layers, kind = list(active_layers(model).values()), model.config.model_type
    if not layers or any(
        len(layer.active_adapters) > 1 or layer.merged or layer.disable_adapters for layer, _ in layers
    ):
        return "the model does not have exactly one LoRA adapter"
    matrices = {weight for layer, _ in layers for weight in (*layer.lora_A.parameters(), *layer.lora_B.parameters())}
    head = model.get_output_embeddings()
    reasons = {
        "the adapter has DoRA or another variant of LoRA": any(
            model.peft_config[name].peft_type != "LORA" or name in layer.lora_variant or layer.lora_bias[name]
            for layer, name in layers
        ),
        "the model is a mixture of experts": any(name.endswith(".experts") for name, _ in model.named_modules()),
        "lora_target_modules includes the head, or a layer that is not linear": any(
            layer is head or not isinstance(layer.base_layer, nn.Linear) for layer, _ in layers
        ),
        "more than LoRA's matrices is trained, as with lora_modules_to_save": (
            any(isinstance(module, AuxiliaryTrainingWrapper) for module in model.modules())
            or any(weight.requires_grad and weight not in matrices for weight in model.parameters())
        ),
        f"lora_r is over {VLLM_RANKS[-1]}": any(layer.r[name] > VLLM_RANKS[-1] for layer, name in layers),
        f"vLLM's LoRA is not known to be right for {kind}": kind not in VLLM_ADAPTS or model_impl != "vllm",
        "lora_target_modules includes the vision encoder": (
            adapts_encoder(model) and (videos or kind not in VLLM_ADAPTS_ENCODER)
        ),
        "vLLM's LoRA kernels need bf16 or fp16 on a GPU": float32_on_gpu,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@torch.no_grad()
def merge(adapted: PeftModel, dtype: torch.dtype) -> tuple[PreTrainedModel, float]:
    """Merge in float32, and cast. Also returns what `lost_to_rounding` does."""
    model = cast(adapted.get_base_model(), torch.float32)
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if isinstance(head, LoraLayer) or isinstance(table, LoraLayer):  # if they are tied, both would get the update
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.clone())
    old = sampled(weights := list(model.parameters()))
    model = adapted.merge_and_unload(safe_merge=True)
    if not model.get_output_embeddings().weight.is_set_to(model.get_input_embeddings().weight):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    if (new := sampled(weights)).equal(old):
        logger.warning("The adapter changes no weight of the layers that it adapts. Did the run earn any reward?")
    return cast(model, dtype), lost_to_rounding(old, new, dtype)


def lost_to_rounding(old: Tensor, new: Tensor, dtype: torch.dtype) -> float:
    """The share of the changed values that bfloat16 cannot tell from the old ones. Warns if `dtype` loses many."""
    old, new = old[old != new], new[old != new]
    lost = {kind: float((old.to(kind) == new.to(kind)).sum() / max(len(old), 1)) for kind in (dtype, torch.bfloat16)}
    if lost[dtype] >= LOST_SHARE:
        logger.warning(
            f"In {str(dtype).removeprefix('torch.')}, {lost[dtype]:.0%} of the weights that training changed round "
            "back to their old values, so the model loses part of what it learnt. Use --dtype float32."
        )
    return lost[torch.bfloat16]


def cast(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """As if it had been loaded in `dtype`. `model.to` would also round the rotary frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    for config in (model.config, *filter(None, (getattr(model.config, name) for name in model.config.sub_configs))):
        config.dtype = dtype
    return model


def sampled(weights: Iterable[Tensor]) -> Tensor:
    parts = (weight.detach().flatten()[:: weight.numel() // SAMPLE | 1].float() for weight in weights)
    return torch.cat([torch.zeros(0), *parts])
