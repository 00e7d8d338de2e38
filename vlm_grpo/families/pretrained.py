"""A model's files, from a Hub name, a model's folder or an adapter's folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    modeling_utils,
)

from vlm_grpo.errors import ConfigError
from vlm_grpo.families.adapters import CONFIG, adapter_config, attach, base_of
from vlm_grpo.families.expert_layout import keep_hub_layout
from vlm_grpo.families.template import Processor

OUTDATED = "outdated.txt"  # beside a run's final model, once the run has saved a later checkpoint


@contextmanager
def refusing_missing_weights() -> Iterator[None]:
    """Around any call of `from_pretrained`, which would only warn, and leave such weights random."""
    report = modeling_utils.log_state_dict_report

    def refuse_or_report(*, loading_info: Any, pretrained_model_name_or_path: str, **others: Any) -> None:
        if missing := sorted(loading_info.missing_keys):
            raise ConfigError(
                f"{pretrained_model_name_or_path} lacks {len(missing)} of the model's weights, such as {missing[0]}, "
                "which would be random. Give a whole checkpoint."
            )
        report(loading_info=loading_info, pretrained_model_name_or_path=pretrained_model_name_or_path, **others)

    with patch.object(modeling_utils, "log_state_dict_report", refuse_or_report):
        yield


def load_config(name_or_path: str, trust_remote_code: bool = False, revision: str | None = None) -> PreTrainedConfig:
    """Every command reads the config before the weights."""
    if (mark := Path(name_or_path, OUTDATED)).is_file():
        raise ConfigError(
            f"The model in {name_or_path} is from before its run was extended, and the run has not ended again. For "
            f"the later weights, give one of its checkpoint-N folders. To use these, delete {mark}."
        )
    base, revision = base_of(name_or_path, revision)
    try:
        config = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code, revision=revision)
    except (OSError, ValueError) as error:
        raise _unloadable(name_or_path, base, error) from error
    keep_hub_layout(config)
    return config


def load_processor(
    name_or_path: str, config: PreTrainedConfig, trust_remote_code: bool, revision: str | None
) -> Processor:
    """An adapter's own if it has one, since that holds the pixel limits of its training."""
    source, revision = base_of(name_or_path, revision)
    has_images = hasattr(config, "vision_config")
    if any(Path(name_or_path).glob("*processor_config.json" if has_images else "tokenizer_config.json")):
        source = name_or_path
    try:
        loader = AutoProcessor if has_images else AutoTokenizer
        return loader.from_pretrained(source, trust_remote_code=trust_remote_code, revision=revision)
    except (OSError, ValueError) as error:
        raise _unloadable(name_or_path, source, error) from error


def load_model(
    name_or_path: str, dtype: torch.dtype | str, trust_remote_code: bool = False, revision: str | None = None
) -> PreTrainedModel:
    """On the CPU, for inference. An adapter's folder gives a `PeftModel`."""
    base, revision = base_of(name_or_path, revision)
    has_images = hasattr(load_config(name_or_path, trust_remote_code, revision), "vision_config")
    loader = AutoModelForImageTextToText if has_images else AutoModelForCausalLM
    try:
        with refusing_missing_weights():
            model = loader.from_pretrained(base, dtype=dtype, trust_remote_code=trust_remote_code, revision=revision)
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(f"Cannot load the weights of {base!r}: {error}") from error
    return (attach(model, name_or_path, revision) if adapter_config(name_or_path) else model).eval()


def _unloadable(name_or_path: str, source: str, error: Exception) -> ConfigError:
    remedy = "Give --model_name_or_path a Hub name, or a folder with config.json and the processor's files."
    if source != name_or_path:
        remedy = (
            f"It is the base of the adapter in {name_or_path}. Run the command from the folder that training ran in, "
            f"or correct base_model_name_or_path in {Path(name_or_path, CONFIG)}."
        )
    return ConfigError(f"Cannot load the model {source!r}: {str(error).splitlines()[0]} {remedy}")
