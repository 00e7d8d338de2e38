"""What `train` and `sft` do alike before the model is loaded: complete the flags, read the data and check both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from peft import PeftConfig, PeftModel
from transformers import TrainingArguments
from trl import ModelConfig, get_quantization_config
from trl.trainer.utils import create_model_from_path

from vlm_grpo.checkpoints.keeper import check_before_loading
from vlm_grpo.config.machine import default_attention
from vlm_grpo.data import DataArguments, Examples, PromptStyle, drop_bad_rows, load_eval_sets, load_train_set
from vlm_grpo.data.media_counts import first_of_each_kind
from vlm_grpo.data.screening import drop_rows
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family, family_from_pretrained
from vlm_grpo.families.adapters import adapter_config, attach, base_of
from vlm_grpo.families.pretrained import refusing_missing_weights
from vlm_grpo.records import Example
from vlm_grpo.rewards import Scorer
from vlm_grpo.training.defaults import adapter_of
from vlm_grpo.training.preflight import check_bitsandbytes, check_wandb_login, preflight

NEED_AN_ADAPTER = ("use_rslora", "use_dora", "load_in_4bit", "load_in_8bit")
SHAPE = {  # our flags, and their keys in an adapter's config
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and those that follow from them. A config is not changed once it is built."""
    values = given | adapter_flags(given)
    if any(value for name, value in given.items() if name.startswith("lora_") or name in NEED_AN_ADAPTER):
        values.setdefault("use_peft", True)
    loading = {"revision": "model_revision", "dtype": "dtype", "attn_implementation": "attn_implementation"}
    chosen = {name: given[flag] for name, flag in loading.items() if given.get(flag)}
    return values | {"model_init_kwargs": chosen | (given.get("model_init_kwargs") or {})}


def open_family(model: ModelConfig, args: Any, ranks: Ranks) -> Family:
    """Everything that can be checked without the rows and the weights."""
    with ranks.together():
        if not model.model_name_or_path:
            raise ConfigError("No model was given. Pass --model_name_or_path with a Hub name or a folder.")
        preflight(args, (args.model_init_kwargs or {}).get("attn_implementation"))
        check_wandb_login(args)
        if model.load_in_4bit or model.load_in_8bit:
            check_bitsandbytes("Loading in 4 or 8 bits")
        check_before_loading(args)
        source = {"trust_remote_code": args.trust_remote_code, "revision": model.model_revision}
        return family_from_pretrained(model.model_name_or_path, **source, **args.prompt_limits)


@dataclass(frozen=True)
class RowLoader:
    """A row is usable if `encode` accepts it."""

    data: DataArguments
    style: PromptStyle
    encode: Callable[[Example], object]
    ranks: Ranks
    scorer: Scorer | None = None  # whose graders must be able to use each reference answer

    def training_set(self) -> Dataset:
        with self.ranks.together():
            rows = load_train_set(self.data)
        return self._screened(rows)

    def validation_sets(self) -> dict[str, Dataset]:
        with self.ranks.together():
            sets = load_eval_sets(self.data)
        return {name: self._screened(rows) for name, rows in sets.items()}

    def _screened(self, rows: Dataset) -> Dataset:
        """Encoding every row is slow, so it is done only to drop some. Else the first of a kind stands for the rest."""
        if self.scorer and self.data.skip_bad_rows:
            with self.ranks.together():
                rows = drop_rows(rows, self.scorer.check_golds(Examples(rows), skip=True).bad)
        if self.data.skip_bad_rows:
            return drop_bad_rows(rows, self.encode, self.style, self.ranks)
        with self.ranks.together():
            for index in first_of_each_kind(rows):
                self.encode(Examples(rows, self.style)[index])
        return rows


@contextmanager
def model_keywords(model: ModelConfig, args: Any) -> Iterator[dict[str, Any]]:
    """Around the construction of a TRL trainer: the arguments that tell it which model to train."""
    quantization = get_quantization_config(model)
    if adapter_config(model.model_name_or_path):
        adapted = continued_adapter(model, args)
        with patch.multiple(args, model_init_kwargs=None):  # they have been used, and TRL would warn that they were not
            yield {"model": adapted, "quantization_config": quantization if getattr(args, "use_vllm", False) else None}
        return
    peft_config = adapter_of(model, args)
    yield {"model": model.model_name_or_path, "quantization_config": quantization, "peft_config": peft_config}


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
