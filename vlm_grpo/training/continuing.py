"""An adapter's folder as the model of `train` or `sft`: the run goes on training that adapter."""

from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import TrainingArguments
from trl import ModelConfig, get_quantization_config
from trl.trainer.utils import create_model_from_path

from vlm_grpo.config.machine import default_attention
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.adapters import adapter_config, attach, base_of
from vlm_grpo.families.pretrained import refusing_missing_weights

SHAPE = {  # our flags, and their keys in an adapter's config
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def adapter_flags(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that the adapter decides, if the model is one. A flag that asks for something else is refused."""
    folder = given.get("model_name_or_path") or ""
    if not folder or (config := adapter_config(folder)) is None:
        return {}
    if Path(given.get("output_dir") or "trainer_output").resolve() in (path := Path(folder).resolve(), path.parent):
        raise ConfigError(
            f"This run starts from the adapter in {folder}, so it must not write there. Choose another --output_dir. "
            "To resume the run that wrote it, pass its own model and --resume_from_checkpoint auto."
        )
    flags = {"use_peft": True} | {flag: config[key] for flag, key in SHAPE.items() if key in config}
    flags = {flag: sorted(value) if isinstance(value, list) else value for flag, value in flags.items()}
    for flag, saved in flags.items():
        wanted = sorted(given[flag]) if isinstance(given.get(flag), list) else given.get(flag)
        if wanted not in (None, saved, [saved], ["all-linear"]):  # PEFT saves the names that all-linear stands for
            raise ConfigError(
                f"Training goes on with the adapter in {folder}, which has {flag}={saved}, not {wanted}. Drop the "
                f"flag, or merge the adapter with `vlm-grpo export {folder} --output DIR` and start from DIR."
            )
    return flags


def continued_adapter(model: ModelConfig, args: TrainingArguments) -> PeftModel:
    """Its base is loaded as TRL loads a model that it is given by name."""
    folder, loading = model.model_name_or_path, dict(args.model_init_kwargs or {})
    base, loading["revision"] = base_of(folder, loading.get("revision"))
    defaults = {
        "attn_implementation": default_attention(args),
        "quantization_config": get_quantization_config(model),
        "trust_remote_code": args.trust_remote_code,
    }
    loading = {name: value for name, value in defaults.items() if value} | loading
    if args.world_size > 1 or args.deepspeed_plugin is not None:
        loading["device_map"] = None
    config = PeftConfig.from_pretrained(folder)
    config.lora_dropout, config.revision = model.lora_dropout, loading["revision"]
    # ZeRO-3 gathers weights in one dtype, so there the adapter must keep its base's.
    is_sharded = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    options = {"config": config, "is_trainable": True, "autocast_adapter_dtype": not is_sharded}
    with refusing_missing_weights():
        return attach(create_model_from_path(base, **loading), folder, **options)
