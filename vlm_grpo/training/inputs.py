"""What `train` and `sft` do alike before the model is loaded: complete the flags, read the data and check both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from trl import ModelConfig, get_quantization_config

from vlm_grpo.checkpoints.keeper import check_before_loading
from vlm_grpo.data import DataArguments, Examples, PromptStyle, drop_bad_rows, load_eval_sets, load_train_set
from vlm_grpo.data.media_counts import first_of_each_kind
from vlm_grpo.data.screening import drop_rows
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family, family_from_pretrained
from vlm_grpo.families.adapters import adapter_config
from vlm_grpo.records import Example
from vlm_grpo.rewards import Scorer
from vlm_grpo.training.continuing import adapter_flags, continued_adapter
from vlm_grpo.training.defaults import adapter_of
from vlm_grpo.training.overrides import overridden
from vlm_grpo.training.preflight import check_bitsandbytes, check_wandb_login, preflight

NEED_AN_ADAPTER = ("use_rslora", "use_dora", "load_in_4bit", "load_in_8bit")


def completed(given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and those that follow from them. A config is not changed once it is built."""
    values = given | adapter_flags(given)
    if any(value for name, value in given.items() if name.startswith("lora_") or name in NEED_AN_ADAPTER):
        values.setdefault("use_peft", True)
    loading = {
        "revision": given.get("model_revision"),
        "dtype": given.get("dtype"),
        "attn_implementation": given.get("attn_implementation"),
    }
    chosen = {name: value for name, value in loading.items() if value}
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
        with overridden(args, model_init_kwargs=None):  # they have been used, and TRL would warn that they were not
            yield {"model": adapted, "quantization_config": quantization if getattr(args, "use_vllm", False) else None}
        return
    peft_config = adapter_of(model, args)
    yield {"model": model.model_name_or_path, "quantization_config": quantization, "peft_config": peft_config}
