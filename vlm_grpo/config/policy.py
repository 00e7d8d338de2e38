"""The flags of the commands that run a model outside training. They have the trainer's names."""

from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.prompts import LimitFlags, PromptFlags
from vlm_grpo.engines.flags import EngineFlags
from vlm_grpo.flags import at_least, flag
from vlm_grpo.rewards.flags import RewardFlags
from vlm_grpo.tools.flags import ToolFlags


@dataclass
class RecipeFlag:
    config: list[str] = flag(
        [], "A recipe: a YAML file of training flags. Flags override it.", action="append", nargs=None
    )
    tasks: list[dict[str, Any]] = field(default_factory=list)  # the recipe's; no flag


@dataclass
class SourceFlags:
    model_name_or_path: str = flag("", "A Hub name, a model's folder or a LoRA adapter's folder.")
    model_revision: str | None = flag(None, "A branch, tag or commit of a Hub model.")
    trust_remote_code: bool = flag(False, "Run the code that comes with the model.")


@dataclass
class PolicyFlags(ToolFlags, RewardFlags, EngineFlags, LimitFlags, PromptFlags, DataArguments, SourceFlags, RecipeFlag):
    reward_funcs: list[str] = flag(["accuracy"], "Rewards, by name or as file.py:function.")
    reward_weights: list[float] | None = flag(None, "One weight per reward.")
    max_completion_length: int = flag(1024, "The most tokens in a completion.", at_least(1))
    seed: int = flag(0, "The same seed gives the same completions.", at_least(0))
    per_device_eval_batch_size: int = flag(32, "Rows in memory at a time.", at_least(1))
    dtype: str = flag("auto", "auto is float32 on a CPU.", choices=["auto", "float32", "bfloat16", "float16"])
