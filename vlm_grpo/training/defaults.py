"""Looks at the model and the checkpoint, so that `config/defaults.py` can choose the flags that were not given."""

from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from peft import LoraConfig
from trl import ModelConfig, get_peft_config

from vlm_grpo.checkpoints import folders
from vlm_grpo.checkpoints.identity import Identity
from vlm_grpo.config.defaults import Saved, choose_for_model
from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.families.lora_targets import ALL, with_targets
from vlm_grpo.planning.memory import memory_of
from vlm_grpo.planning.model import empty_model
from vlm_grpo.training.fitting import intended_run


def saved_settings(args: Any) -> Saved:
    """Of the run that will be resumed. A folder that holds one can only be resumed or overwritten."""
    request = str(args.resume_from_checkpoint or "false")
    if request.lower() == "false" and args.overwrite_output_dir:
        return {}
    is_named = request.lower() not in ("auto", "true", "false")
    checkpoint = Path(request) if is_named else folders.newest_whole(Path(args.output_dir))[0]
    with suppress(*folders.UNREADABLE):  # the resume says what is wrong with it
        return Identity.of(checkpoint).settings if checkpoint else {}
    return {}


def completed_adapter(model: Any, peft_config: Any, args: Any) -> Any:
    """The PEFT config with its layers. `model` is a name or a model."""
    if not isinstance(peft_config, LoraConfig):
        return peft_config
    saved = saved_settings(args)
    if saved.get("lora_target_modules") and peft_config.target_modules in (None, ALL, {ALL}):
        layers = {name: saved.get(f"lora_{name}") for name in ("target_modules", "target_parameters")}
        return replace(peft_config, **layers)
    revision = (args.model_init_kwargs or {}).get("revision")
    shapes = empty_model(model, None, args.trust_remote_code, revision) if isinstance(model, str) else model
    return with_targets(peft_config, shapes)


def choose_for_run(model: Any, peft_config: Any, quantization: Any, args: VLMGRPOConfig, ranks: Ranks) -> Saved:
    """What the trainer was given decides all but the validation flags. Returns the saved settings."""
    saved, first = saved_settings(args), intended_run(model, peft_config, quantization, args, ranks)
    parameters = first.model.parameters if first else inf

    def fits() -> bool:
        run = intended_run(model, peft_config, quantization, args, ranks)
        return all(ranks.gather(run is None or memory_of(run).fits))

    choose_for_model(args, parameters, peft_config is not None or hasattr(model, "peft_config"), saved, fits)
    return saved


def choose_dtype(model: ModelConfig, args: VLMGRPOConfig) -> None:
    """For a command. An adapter's frozen base is loaded in 16 bits, to which mixed precision rounds it anyway."""
    if model.dtype is None:
        half = "bfloat16" if args.bf16 and model.use_peft else "float32"
        model.dtype = args.chosen["dtype"] = saved_settings(args).get("dtype") or half
    args.model_init_kwargs = {"dtype": model.dtype, **(args.model_init_kwargs or {})}


def adapter_of(model: ModelConfig, args: Any) -> Any:
    """The PEFT config that a command's flags ask for, if any."""
    if peft_config := get_peft_config(model):
        peft_config.revision = (args.model_init_kwargs or {}).get("revision")  # so the adapter names its exact base
    return completed_adapter(model.model_name_or_path, peft_config, args)
