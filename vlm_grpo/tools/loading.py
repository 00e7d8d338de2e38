"""From what a user types to the kinds of episode."""

import inspect
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from vlm_grpo.errors import ConfigError
from vlm_grpo.rewards.registry import load_callable
from vlm_grpo.tools.environments import Kind, Tool
from vlm_grpo.tools.zoom import Zoom

Kinds = dict[str | None, Kind]  # by the value of a row's `environment`; None is for every row

BUILT_IN = {"zoom": Zoom}
OFF = "none"  # overrides a recipe's


def listed(specs: object) -> list[Any]:
    return [] if specs is None else list(specs) if isinstance(specs, list | tuple) else [specs]


def load_kinds(tools: list[object], environments: list[object], zoom_pixels: int) -> Kinds:
    """A class among the `tools` is an environment, so that `--tools zoom` works."""
    loaded = [_load(spec, "tool") for spec in tools if spec != OFF]
    named = [pair for spec in environments if spec != OFF for pair in _named(spec)]
    named += [(None, each) for each in loaded if inspect.isclass(each)]
    factories = {name: _load(spec, "environment") for name, spec in named}
    if len(factories) < len(named) or (None in factories and len(named) > 1):
        raise ConfigError(
            f"{len(named)} environments were given, and an episode has one. Give each a name of its own, as "
            "--environment a=zoom b=file.py:Class, and give the rows an `environment` column."
        )
    functions, zoom = [each for each in loaded if not inspect.isclass(each)], partial(Zoom, zoom_pixels)
    if functions and not factories:
        return {None: Kind(functions, None)}
    return {name: Kind(functions, zoom if factory is Zoom else factory) for name, factory in factories.items()}


def _named(spec: object) -> list[tuple[str | None, object]]:
    if isinstance(spec, Mapping):
        return list(spec.items())
    match = re.fullmatch(r"([\w-]+)=(.+)", spec) if isinstance(spec, str) else None
    return [(match[1], match[2]) if match else (None, spec)]


def _load(spec: object, kind: str) -> Tool:
    if callable(spec):
        return spec
    if not isinstance(spec, str):
        wanted = "a function" if kind == "tool" else "its class, or a function that makes one"
        raise ConfigError(f"The {kind} {spec!r:.80} cannot be called. Give {wanted}.")
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if ":" in spec:
        return load_callable(spec, kind)
    if spec.endswith(".py"):
        raise ConfigError(f"The {kind} {spec!r} names a file but nothing in it. Write {spec}:NAME.")
    raise ConfigError(
        f"There is no {kind} named {spec!r}. Use {', '.join(BUILT_IN)}; or your own, as file.py:name or "
        "package.module:name."
    )
