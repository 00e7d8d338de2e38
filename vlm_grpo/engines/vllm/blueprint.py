"""What an engine must know of the policy beyond its config. No weight's value is needed to work it out."""

from dataclasses import dataclass, field
from typing import Any

from peft import PeftModel
from transformers import BitsAndBytesConfig, PreTrainedModel

from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.engines.vllm.weights import PolicyWeights
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family
from vlm_grpo.families.adapters import VLLM_RANKS, active_layers, adapts_encoder, why_merged
from vlm_grpo.families.weight_names import engine_view


@dataclass(frozen=True)
class Blueprint:
    architecture: str
    tied: bool  # whether the head is the embedding
    dtype: str
    vision: dict[str, int] = field(default_factory=dict)  # changes to the vision encoder's config
    lora: dict[str, Any] = field(default_factory=dict)  # arguments of vllm.LLM; none if there is no adapter to apply

    @classmethod
    def of(
        cls, model: PreTrainedModel, family: Family, settings: VLLMSettings, quantization: object = None
    ) -> "Blueprint":
        """Refuses a model that cannot be synced. `quantization` is the config that it is yet to be loaded with."""
        if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
            raise ConfigError("vLLM needs an adapter that merges into the weights. Use LoRA, or --use_vllm false.")
        weights = PolicyWeights(model)
        dtype = str(weights.dtype).removeprefix("torch.") if settings.dtype == "auto" else settings.dtype
        reason = why_merged(model, dtype == "float32" and settings.on_gpu, settings.model_impl, settings.max_videos > 0)
        loaded = model.hf_quantizer.quantization_config if getattr(model, "is_quantized", False) else None
        _check_precision(quantization or loaded, settings, reason)
        view = engine_view(family, weights.model, weights.dtype, settings.model_impl)
        return cls(weights.architecture, weights.tied, dtype, view.vision_config, {} if reason else _lora(model))


def _check_precision(quantization: object, settings: VLLMSettings, why_merged: str | None) -> None:
    """Rounding to 8 bits or fewer would undo an update that is merged into the weights."""
    if quantization and not isinstance(quantization, BitsAndBytesConfig):
        raise ConfigError(
            "This quantised checkpoint cannot be synced to vLLM. Load the original model with --load_in_4bit, or pass "
            "--use_vllm false."
        )
    if why_merged and (quantization or settings.quantization):
        what, other = ("Weights in 4 or 8 bits need", "load the model in bf16, or pass --use_vllm false")
        if settings.quantization:
            what, other = "vllm_quantization needs", "or drop the flag"
        raise ConfigError(
            f"{what} a LoRA adapter that vLLM applies itself, but {why_merged}. Use plain LoRA on a dense model's "
            f"linear layers, {other}."
        )


def _lora(model: PreTrainedModel) -> dict[str, Any]:
    layers = active_layers(model)
    rank = max(layer.r[name] for layer, name in layers.values())
    arguments = {"enable_lora": True, "max_lora_rank": min(size for size in VLLM_RANKS if size >= rank)}
    if adapts_encoder(model):  # vLLM has other names for its layers, so all get room for an adapter
        return arguments | {"enable_tower_connector_lora": True}
    return arguments | {"lora_target_modules": sorted({name.rpartition(".")[2] for name in layers})}
