"""From what a user types to a reward function."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from vlm_grpo.errors import ConfigError
from vlm_grpo.rewards.functions import REWARDS, BuiltIn, RewardFunction

Reward = str | RewardFunction
LARGEST = 1e15  # of a reward or a weight: the squares in a group's variance overflow float32 not far above this


def resolve_reward(spec: str) -> RewardFunction | None:
    """A registered name, `file.py:function` or `module:function`. None for a reward model's id or folder."""
    if spec in REWARDS:
        return REWARDS[spec]
    if ":" in spec and not os.path.isdir(spec):
        return load_callable(spec, "reward")
    if spec.endswith(".py"):
        raise ConfigError(f"The reward {spec!r} names a file but no function. Write {spec}:FUNCTION.")
    if "/" in spec or os.path.isfile(os.path.join(spec, "config.json")):
        return None
    raise ConfigError(
        f"There is no reward named {spec!r}. Use one of {', '.join(REWARDS)}; or your own, as file.py:function or "
        "package.module:function."
    )


def resolve_rewards(reward_funcs: Any, weights: Sequence[float] | None) -> list[Any]:
    """Our names and `file.py:function` become functions. A reward model's id stays, for the trainer to load."""
    specs = [] if reward_funcs is None else reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
    if not specs:
        raise ConfigError("No reward was given. Pass reward_funcs, for instance `accuracy format`.")
    if weights is not None and len(weights) != len(specs):
        raise ConfigError(f"There are {len(weights)} reward_weights for {len(specs)} rewards. Give one for each.")
    if not all(abs(weight) <= LARGEST for weight in (() if weights is None else weights)):
        raise ConfigError(f"reward_weights is {weights}. Give finite numbers, at most {LARGEST:g} in size.")
    return [(resolve_reward(spec) or spec) if isinstance(spec, str) else spec for spec in specs]


def named_functions(funcs: Iterable[Reward]) -> dict[str, RewardFunction]:
    """Each function under the name that it is logged by. A repeated name gets its position, from 1."""
    named: dict[str, RewardFunction] = {}
    for number, func in enumerate(funcs, start=1):
        if isinstance(func, str):
            raise ConfigError(
                f"{func!r} can only be a reward model, and those run only in training. Give a reward's name, or "
                "file.py:function."
            )
        name = getattr(inner := _unwrapped(func), "__name__", type(inner).__name__)
        named[f"{name}_{number}" if name in named else name] = func
    return named


def built_in(func: object) -> BuiltIn | None:
    """Our reward that `func` is, or wraps in a partial."""
    return inner if isinstance(inner := _unwrapped(func), BuiltIn) else None


def bound_keywords(func: RewardFunction) -> dict[str, Any]:
    return func.keywords if isinstance(func, partial) else {}


def _unwrapped(func: object) -> object:
    return _unwrapped(func.func) if isinstance(func, partial) else func


def load_callable(spec: str, kind: str) -> Callable[..., Any]:
    """`file.py:name` or `module:name`. `kind` is what an error calls it."""
    source, _, name = spec.rpartition(":")
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if path and not path.is_file():
        raise ConfigError(f"The {kind} {spec!r}: there is no file {path}.")
    # A file may import its neighbours. `python -m vlm_grpo` finds modules in the working folder, so `vlm-grpo` should.
    if (folder := str(path.parent) if path else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        module = _load_file(path) if path else importlib.import_module(source)
    except Exception as error:
        raise ConfigError(f"The {kind} {spec!r}: importing {source} raised {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise ConfigError(
            f"The {kind} {spec!r}: {source} has no function {name!r}. It has: {', '.join(own) or 'none'}."
        )
    return function


def _load_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"  # a user's math.py must not replace Python's
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
