"""How a model was asked and graded in its training, as defaults for `vlm-grpo eval`.

A model's folder may come from anyone. Nothing in it can make us run code, or send a request or a key anywhere.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from vlm_grpo.data.prompts import LimitFlags, PromptFlags
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import declared_in
from vlm_grpo.rewards import RewardFlags
from vlm_grpo.rewards.registry import REWARDS
from vlm_grpo.runlog.settings import SETTINGS, trained_settings
from vlm_grpo.tools import ToolFlags
from vlm_grpo.tools.loading import BUILT_IN, OFF, listed
from vlm_grpo.tools.zoom import Zoom

Values = dict[str, Any]
UNKNOWN = ["(not recorded)"]
INHERITED = {"name", "reward_funcs", "reward_weights", "max_completion_length"}
INHERITED |= declared_in([PromptFlags, LimitFlags, ToolFlags, RewardFlags]).keys() - {"judge_url", "judge_api_key_env"}
# Whoever gives the first of these flags anew also replaces the others.
TOGETHER = (("reward_funcs", "reward_weights", "accuracy_reward"), ("tools", "environment"), ("environment", "tools"))


def trained_flags(model: str, revision: str | None) -> Values:
    """Those of a run's folder, its checkpoint or its export, which may be on the Hub. Empty for any other model."""
    folder = Path(model)
    with suppress(OSError, ValueError):  # it has no such file
        folder = folder if folder.exists() else Path(cached_file(model, SETTINGS, revision=revision)).parent
    if not (config := trained_settings(folder)):
        return {}
    config = {"show_options": False, "show_context": False} | config  # the releases before these flags showed neither
    if (names := config.get("tool_names")) and not (config.get("tools") or config.get("environment")):
        config["tools"] = ["zoom"] if names == [Zoom.image_zoom_in_tool.__name__] else names
    tasks = [_inherited(task, UNKNOWN * ("accuracy_reward" in task)) for task in config.get("tasks") or ()]
    values = _inherited(config, []) | {"tasks": tasks, "gold_meanings": config.get("gold_meanings")}
    if "judge_max_score" in config and "judge_rubric" not in config:
        values["judge_rubric"] = UNKNOWN
    return values


def layered(*layers: Mapping[str, Any]) -> Values:
    """A later layer wins."""
    values: Values = {}
    for layer in layers:
        replaced = {name for first, *others in TOGETHER if first in layer for name in others}
        values = {name: value for name, value in values.items() if name not in replaced} | dict(layer)
    return values


def refuse_code(values: Values, given: Values, *names: str) -> None:
    """`given` are those of the `values` that the user gave."""
    for name in names:
        specs = [] if values.get(name) == given.get(name) else list(map(str, values.get(name) or ()))
        if any(spec.rpartition("=")[2] not in (*REWARDS, *BUILT_IN, OFF) or ":" in spec for spec in specs):
            raise ConfigError(
                f"The model was trained with {name} {' '.join(specs):.300}, and `eval` runs no code that only a "
                f"model's folder names. Pass --{name} yourself, with your own functions as file.py:name."
            )
    if values.get("judge_rubric") == UNKNOWN and "judge" in str(values.get("reward_funcs")):
        raise ConfigError("The model's judge had a rubric that its export does not hold. Pass --judge_rubric.")


def _inherited(config: Values, other_rewards: list[str]) -> Values:
    """An export leaves out rewards that name a file. Of a Python run, older logs have only the accuracy reward."""
    values = {name: value for name, value in config.items() if name in INHERITED}
    if "reward_funcs" not in values and (known := values.get("accuracy_reward") or other_rewards):
        values |= {"reward_funcs": listed(known), "reward_weights": None}
    return {name: value for name, value in values.items() if name != "reward_funcs" or value not in ([], [OFF])}
