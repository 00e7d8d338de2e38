"""Calling a reward function as TRL does, and saying which row it failed on."""

import asyncio
import inspect
import math
import os
import threading
import traceback
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

from vlm_grpo.errors import RewardError, VLMGRPOError

_SETTINGS = ("box_convention", "max_completion_length")


def call_rewards(
    funcs: dict[str, Callable[..., Any]], columns: dict[str, list[Any]], shared: dict[str, Any], origins: list[str]
) -> dict[str, list[float | None]]:
    """`columns` and `origins` have an entry a completion. Async functions run side by side."""
    started: dict[str, Callable[[], Any]] = {}
    rewards = {}
    try:
        for name, func in funcs.items():
            started[name] = _start(func, shared | columns)
        for name, result in started.items():
            rewards[name] = result()
    except Exception as error:
        raise _blame(name, funcs[name], error, columns, shared, origins) from error
    return {name: _checked(name, values, origins) for name, values in rewards.items()}


def _start(func: Callable[..., Any], keywords: dict[str, Any]) -> Callable[[], Any]:
    if isinstance(func, partial):  # what the user bound wins over the run's settings
        keywords = keywords | {name: func.keywords[name] for name in _SETTINGS if name in func.keywords}
    returned = func(**keywords)
    if inspect.isawaitable(returned):
        return asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop(os.getpid())).result
    return lambda: returned


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the process's life, since a function's HTTP client is tied to the loop that it first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


def _blame(
    name: str,
    func: Callable[..., Any],
    error: Exception,
    columns: dict[str, list[Any]],
    shared: dict[str, Any],
    origins: list[str],
) -> RewardError:
    """The function saw the whole batch, so call it again a row at a time to learn which one it fails on."""
    quiet = shared | {key: lambda *_, **__: None for key in ("log_metric", "log_extra") if key in shared}
    where = f"{origins[0]} or a later row of its batch (no row fails alone)"
    for origin in dict.fromkeys(origins):
        positions = [at for at, other in enumerate(origins) if other == origin]
        try:
            _start(func, quiet | {key: [values[at] for at in positions] for key, values in columns.items()})()
        except Exception as again:
            if type(again) is type(error):
                where, error = origin, again
                break
    if isinstance(error, VLMGRPOError):
        return RewardError(f"{where}: {error}")
    frame = traceback.extract_tb(error.__traceback__)[-1]
    detail = f" ({frame.filename}, line {frame.lineno})"
    if frame.filename == __file__:
        detail = f". It is called with the keywords {', '.join(columns | shared)}: take those you need, and **kwargs."
    return RewardError(f"{where}: the reward `{name}` raised {type(error).__name__}: {error}{detail}")


def _checked(name: str, values: Any, origins: list[str]) -> list[float | None]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(origins):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise RewardError(
            f"The reward `{name}` returned {got} for {len(origins)} completions, from {origins[0]} on. "
            "Return a list with a number or None for each."
        )
    return [_number(name, value, origin) for value, origin in zip(values, origins, strict=True)]


def _number(name: str, value: Any, origin: str) -> float | None:
    try:
        number = math.nan if value is None else math.inf if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.inf
    if math.isinf(number):
        raise RewardError(f"{origin}: the reward `{name}` returned {value!r:.80}. Return a finite number or None.")
    return None if math.isnan(number) else number
