"""A run's tools and environments: all that `train`, `eval` and `sft` need to know about them."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.flags import flags_of
from vlm_grpo.records import Example
from vlm_grpo.rewards.episodes import EnvironmentReward
from vlm_grpo.rewards.functions import ZoomReward
from vlm_grpo.rewards.registry import built_in
from vlm_grpo.tools.flags import ToolFlags
from vlm_grpo.tools.loading import OFF, Kinds, listed, load_kinds
from vlm_grpo.tools.zoom import Zoom, name_coordinates

if TYPE_CHECKING:
    from vlm_grpo.engines.base import Engine
    from vlm_grpo.families import Family
    from vlm_grpo.families.template import Offer
    from vlm_grpo.tools.episodes import Rules


class Toolbox:
    """With no tools it is false, and leaves all that it is given as it is."""

    rules: Rules  # set by `attach`

    def __init__(self, kinds: Kinds, flags: ToolFlags, convention: str | None) -> None:
        self._kinds, self.flags, self._convention = kinds, flags, convention
        self._zooms = any(kind.zooms for kind in kinds.values())

    @staticmethod
    def of(parsed: object, tools: object = None, environment_factory: object = None) -> Toolbox:
        """From any object that has some `ToolFlags`, and from the arguments of TRL's trainer."""
        if isinstance(tools, Toolbox):
            return tools
        flags = flags_of(ToolFlags, parsed)
        specs = listed(flags.tools) + listed(tools), listed(flags.environment) + listed(environment_factory)
        toolbox = Toolbox(load_kinds(*specs, flags.zoom_pixels), flags, getattr(parsed, "box_convention", None))
        if not any(spec == OFF for spec in specs[0] + specs[1]):
            toolbox._refuse_idle_flags(is_recorded=not hasattr(parsed, "max_tool_images"))
        return toolbox

    def __bool__(self) -> bool:
        return bool(self._kinds)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for kind in self._kinds.values() for name in kind.names))

    @property
    def max_images(self) -> int:
        """The most that an episode adds to its row's."""
        return self.flags.max_tool_images if self else 0

    def with_rewards(self, rewards: Any, weights: Sequence[float] | None) -> tuple[Any, Any]:
        """Add each `get_reward`, under its class's name and with weight 1, as TRL does."""
        if not self.names and any(each == "zoom" or isinstance(built_in(each), ZoomReward) for each in listed(rewards)):
            raise ConfigError(
                "The `zoom` reward is always 0 with no tools. Pass --environment zoom, or drop it from --reward_funcs."
            )
        own = list(dict.fromkeys(kind.type.__name__ for kind in self._kinds.values() if kind.has_reward))
        if not own:
            return rewards, weights
        rewards = [reward for reward in listed(rewards) if reward != OFF]
        if weights is not None and len(weights) != len(rewards):
            raise ConfigError(
                f"There are {len(weights)} reward_weights for {len(rewards)} rewards. Give one for each, and none for "
                "the environment's `get_reward`, whose weight is 1."
            )
        return [*rewards, *map(EnvironmentReward, own)], None if weights is None else [*weights, *[1.0] * len(own)]

    def check_convention(self, of_task: str | None) -> None:
        if of_task not in (None, self._convention) and self._zooms:
            raise ConfigError(
                f"A task has box_convention={of_task}, and `zoom` has the run's. Set it for the whole run."
            )

    def rows(self, dataset: Any, count: int, max_steps: int) -> Any:
        """An environment needs no data if `reset` returns the prompt. It then gets `count` empty rows."""
        if dataset is not None or None not in self._kinds or self._kinds[None].type is type(None):
            return dataset
        if max_steps <= 0:
            raise ConfigError("With an environment and no train_dataset, nothing says when to stop. Set max_steps.")
        from datasets import Dataset

        return Dataset.from_dict({"prompt": [[{"role": "user", "content": ""}]] * count})

    def attach(self, family: Family, context_length: int | None = None) -> None:
        """From now on the family's prompts describe the tools."""
        if not self:
            return
        from vlm_grpo.tools.dialects import choose_dialect
        from vlm_grpo.tools.episodes import Rules

        if self._zooms and not family.has_tower:
            raise ConfigError("`zoom` returns images, and this is a text-only model. Choose a vision-language model.")
        if self._zooms and not self.flags.max_tool_images:
            raise ConfigError("`zoom` returns images, and max_tool_images is 0. Raise it.")
        # The prompt tells the model zoom's coordinates, so from now on the rewards know them too.
        family.box_convention = self._convention or family.box_convention or ("thousandths" if self._zooms else None)
        placeholder = family.processor.image_token if self._zooms else ""
        self.rules = Rules(
            family=family,
            dialect=choose_dialect(family.template, self.flags.tool_call_format, placeholder),
            flags=self.flags,
            kinds=self._kinds,
            context_length=context_length or family.context_length,
            slots=asyncio.Semaphore(self.flags.tool_concurrency),
        )
        family.template.with_tools = self._offer

    def wrap(self, engine: Engine) -> Engine:
        """The engine that plays whole episodes with `engine`. Call `attach` first."""
        if not self:
            return engine
        from vlm_grpo.tools.engine import EpisodeEngine

        return EpisodeEngine(engine, self.rules)

    def _offer(self, example: Example) -> Offer:
        kind, asked = self.rules.kind_of(example), str(self.rules.family.box_convention)
        if kind.zooms and (written := example.columns.get("box_convention")) and written != asked:
            raise DataError(
                f"{example.origin}: its boxes are in `{written}` coordinates, and `zoom` asks for `{asked}`. Pass "
                f"--box_convention {written}, to `sft` and `train` alike."
            )
        schemas = [name_coordinates(schema, asked) for schema in kind.schemas] if kind.zooms else kind.schemas
        return partial(self.rules.dialect.for_prompt(example.prompt).render, tools=schemas)

    def _refuse_idle_flags(self, is_recorded: bool) -> None:
        """`sft` has no limits, and may take its tools from the rows."""
        has_zoom = any(kind.type is Zoom for kind in self._kinds.values())
        for flag in fields(self.flags):
            is_used = (
                has_zoom if flag.name == "zoom_pixels" else self or (is_recorded and flag.name == "tool_call_format")
            )
            if not is_used and (value := getattr(self.flags, flag.name)) not in (flag.default, []):
                wanted = "--environment zoom" if flag.name == "zoom_pixels" else "--tools or --environment"
                raise ConfigError(f"{flag.name}={value} has no effect here. Pass {wanted}, or drop it.")
