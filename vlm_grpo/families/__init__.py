"""All that differs by model. Nothing outside this folder branches on the model's type."""

from typing import Any

from transformers import PreTrainedConfig

from vlm_grpo.families.base import Family, no_video
from vlm_grpo.families.gemma import Gemma3, Gemma4
from vlm_grpo.families.internvl import InternVL
from vlm_grpo.families.layers import why_not_packable
from vlm_grpo.families.onevision import OneVision
from vlm_grpo.families.other_vision import OtherVision
from vlm_grpo.families.pretrained import load_config, load_processor
from vlm_grpo.families.qwen import GLM4V, Qwen2VL, Qwen3VL, Qwen25VL
from vlm_grpo.families.smolvlm import SmolVLM, SmolVLM2
from vlm_grpo.families.template import Processor

__all__ = ["load_family"]

VISION_FAMILIES: dict[str, type[Family]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3VL),
    "idefics3": SmolVLM,
    "smolvlm": SmolVLM2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "internvl": InternVL,
    "llava_onevision": OneVision,
    "glm4v": GLM4V,
}


def shares_prompt(model_config: PreTrainedConfig) -> bool:
    """Whether a group can share its prompt, for a caller that has no processor."""
    is_known = not hasattr(model_config, "vision_config") or model_config.model_type in VISION_FAMILIES
    return is_known and why_not_packable(model_config.get_text_config()) is None


def check_takes_video(model_config: PreTrainedConfig) -> None:
    """Refuse rows with videos from the config alone, so before any weight is loaded."""
    if not VISION_FAMILIES.get(model_config.model_type, Family).takes_video:
        raise no_video(model_config, "The data has videos")


def load_family(model_config: PreTrainedConfig, processor: Processor, **limits: Any) -> Family:
    """The family of a model. `limits` are the keywords of `Family`."""
    if not hasattr(processor, "image_processor"):
        return Family(model_config, processor, **limits)
    return VISION_FAMILIES.get(model_config.model_type, OtherVision)(model_config, processor, **limits)


def family_from_pretrained(
    name_or_path: str, *, trust_remote_code: bool = False, revision: str | None = None, **limits: Any
) -> Family:
    """The same from a Hub name, a model's folder or an adapter's folder, without loading the weights."""
    config = load_config(name_or_path, trust_remote_code, revision)
    return load_family(config, load_processor(name_or_path, config, trust_remote_code, revision), **limits)
