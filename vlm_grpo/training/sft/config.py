"""The warm start's flags: TRL's, and those of `train` that decide what a prompt is."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trl import SFTConfig

from vlm_grpo.config.inherited import rule_of
from vlm_grpo.config.machine import default_attention, on_this_machine
from vlm_grpo.config.shared import SFTFlags
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import check_flags, flag
from vlm_grpo.rewards.flags import CONVENTIONS
from vlm_grpo.tools import OfferFlags

ROWS_STAY_APART = "rows are padded, so that each keeps its own images and positions"
OUR_READERS = "rows are read and encoded as in `train`, a batch at a time"
COMPLETION_ONLY = "the loss is always on the worked answer alone, or on an episode's assistant turns"
FIXED_FLAGS: dict[str, tuple[list[object], str]] = {  # each with the values that it may have
    "packing": ([False], ROWS_STAY_APART),
    "eval_packing": ([None, False], ROWS_STAY_APART),
    "packing_strategy": (["bfd"], ROWS_STAY_APART),
    "padding_free": ([False], ROWS_STAY_APART),
    "truncation_mode": (["keep_start"], "rows are never truncated"),
    "completion_only_loss": ([None, True], COMPLETION_ONLY),
    "assistant_only_loss": ([False], COMPLETION_ONLY),
    "dataset_text_field": (["text"], OUR_READERS),
    "dataset_kwargs": ([None], OUR_READERS),
    "dataset_num_proc": ([None], OUR_READERS),
    "pad_token": ([None], "padding is masked, so its token makes no difference"),
    "shuffle_dataset": ([False], "rows are shuffled anyway, unless train_sampling_strategy is sequential"),
    "train_sampling_strategy": (["random", "sequential"], "a row's length is not known until it is encoded"),
    "chat_template_path": ([None], "give both commands the template in chat_template_kwargs"),
    "fsdp": ([None, False, ""], "models are sharded with DeepSpeed (launch/accelerate_zero3.yaml)"),
}
for name in ("parallelism_config", "enable_jit_checkpoint", "save_on_each_node"):  # as in `train`
    FIXED_FLAGS[name] = [None, False], str(rule_of(name).unsupported)


@dataclass
class VLMSFTConfig(OfferFlags, SFTFlags, SFTConfig):
    _VALID_DICT_FIELDS = [*SFTConfig._VALID_DICT_FIELDS, "chat_template_kwargs"]
    max_skipped_updates: ClassVar[int] = 1  # for `StoppingCallback`; a non-finite gradient stops the run at once

    box_convention: str | None = flag(
        None, "The coordinates that `zoom` asks for in the prompt (default: the family's).", choices=CONVENTIONS
    )

    def __post_init__(self) -> None:
        for name, (allowed, reason) in FIXED_FLAGS.items():
            if getattr(self, name) not in allowed:
                raise ConfigError(f"{name}={getattr(self, name)} is not supported: {reason}. Drop the flag.")
        check_flags(self)
        if self.box_convention and not (self.tools or self.environment):
            raise ConfigError("box_convention has no effect here. Pass --environment zoom, or drop it.")
        with on_this_machine(self):
            super().__post_init__()
        self.remove_unused_columns = False  # the collator takes whole examples
        if attention := default_attention(self):
            self.model_init_kwargs = {"attn_implementation": attention, **(self.model_init_kwargs or {})}  # type: ignore[has-type]


def with_validation_schedule(given: dict[str, Any]) -> dict[str, Any]:
    """A validation set with no schedule of its own is run before the first step, with every save, and at the end."""
    if not given.get("eval_dataset_name") or given.get("eval_strategy", "no") != "no":
        return given
    by_epoch = given.get("save_strategy") == "epoch" and not given.get("eval_steps")
    steps = given.get("eval_steps") or given.get("save_steps", SFTConfig.save_steps)
    schedule = {"eval_strategy": "epoch"} if by_epoch else {"eval_strategy": "steps", "eval_steps": steps}
    return {"eval_on_start": True} | given | schedule
