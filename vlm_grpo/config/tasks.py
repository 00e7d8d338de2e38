"""A recipe's `tasks:`. Each is a mapping of flags, which take the place of the recipe's own for that task."""

from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.prompts import PromptFlags
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import POSITIVE, flag, flags_of
from vlm_grpo.rewards.flags import RewardFlags
from vlm_grpo.tasks import check_names

Flags = TypeVar("Flags")
TaskEntry = dict[str, Any]


@dataclass
class TaskFlags(RewardFlags, PromptFlags, DataArguments):
    name: str = flag("", "The task's name in the log and the report.")
    weight: float = flag(1.0, "Its share of the prompts is this over the sum of the weights.", POSITIVE)
    reward_funcs: list[str] | None = flag(None, "Its rewards.")
    reward_weights: list[float] | None = flag(None, "One weight per reward.")


def checked_tasks(entries: list[TaskEntry]) -> list[TaskEntry]:
    """A task does not inherit the recipe's validation sets, nor the flags about rewards that it has replaced."""
    check_names([entry.get("name") for entry in entries])
    for entry in entries:
        flags_of(TaskFlags, entry)
        if not entry.get("dataset_name"):
            raise ConfigError(f"The task {entry['name']} has no data. Give it a dataset_name.")
        entry.setdefault("eval_dataset_name", [])
        if "reward_funcs" in entry:
            for name in ("reward_weights", "accuracy_reward", *["judge_url"] * ("judge" not in entry["reward_funcs"])):
                entry.setdefault(name, None)
    return entries


def for_task(flags: Flags, entry: TaskEntry) -> Flags:
    """A dataclass of flags, with the values that the task gives it."""
    names = {each.name for each in fields(flags)} & entry.keys()  # type: ignore[arg-type]
    return replace(flags, **{name: entry[name] for name in names})  # type: ignore[type-var]


def named_for_task(sets: dict[str, Any], entry: TaskEntry) -> dict[str, Any]:
    """A task's only validation set has the task's name, and several are TASK.SET."""
    task = entry.get("name")
    return {name if not task else task if len(sets) == 1 else f"{task}.{name}": rows for name, rows in sets.items()}
