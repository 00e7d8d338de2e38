"""Which flags differ from a checkpoint's, and what that means for a resume. Each flag is declared with its rule."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from vlm_grpo.config.inherited import rule_of
from vlm_grpo.flags import FIXED, IGNORED, RESCORES, OnResume

Settings = dict[str, Any]

STATEFUL_SCHEDULES = {"reduce_lr_on_plateau", "greedy"}


def among(names: Iterable[str], patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns.split())]


def with_rule(names: Iterable[str], rule: OnResume) -> list[str]:
    return [name for name in names if rule_of(name).on_resume & rule]


def changed(old: Settings, new: Settings) -> list[str]:
    """A flag that only one of the two has is not a change."""
    return [name for name in new if name in old and old[name] != new[name] and not with_rule([name], IGNORED)]


def changes_validation(names: list[str], new: Settings) -> bool:
    """Whether these changed flags give the same weights another score."""
    patterns = " ".join(name for name in ("temperature", "top_p") if new.get(f"eval_{name}") is None)
    if "reward" in (new.get("metric_for_best_model") or ""):
        patterns += f" reward_funcs reward_weights {code_setting('*').replace(' ', '?')}"
    is_grader = code_setting(str(new.get("accuracy_reward"))) in names
    return bool(with_rule(names, RESCORES) or among(names, patterns) or is_grader)


def code_setting(name: str, kind: str = "reward") -> str:
    return f"the code digest of the {kind} {name}"


def fixed(names: list[str], old: Settings, new: Settings) -> list[str]:
    """Those of the changed flags that no resume can take."""
    patterns = ""
    if old["zero_stage"] is not None:
        patterns += " bf16 fp16"
    if old.get("use_adaptive_entropy"):
        patterns += " entropy_coef"
    if {old.get("lr_scheduler_type"), new.get("lr_scheduler_type")} & STATEFUL_SCHEDULES:
        patterns += " lr_scheduler_*"
    return with_rule(names, FIXED) + among(names, patterns)
