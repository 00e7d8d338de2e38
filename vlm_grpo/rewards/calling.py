"""Calling a reward function as TRL does, under a deadline, and saying which row it failed on."""

import inspect
import logging
import math
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from vlm_grpo.errors import RewardError, Stopped, VLMGRPOError
from vlm_grpo.rewards.deadline import Overdue, deadline, is_cut_short
from vlm_grpo.rewards.episodes import AS_WRITTEN, OWN_REWARD, EnvironmentReward
from vlm_grpo.rewards.event_loop import submit
from vlm_grpo.rewards.registry import LARGEST, RewardFunction, bound_keywords, built_in
from vlm_grpo.terminal import printable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RewardCall:
    """The keywords of one call. `columns` and `origins` have one entry per completion."""

    columns: dict[str, list[Any]]
    origins: list[str]
    settings: dict[str, Any]  # what a column, or a keyword that the user bound, overrides
    flags: dict[str, Any]  # the same, for our rewards only: a user's function may have parameters of these names
    hooks: dict[str, Any]

    def keywords(self, func: RewardFunction) -> dict[str, Any]:
        settings = (self.flags if built_in(func) else {}) | self.settings
        columns = {
            name: [settings[name] if value is None else value for value in values] if name in settings else values
            for name, values in self.columns.items()
        }
        # Ours read the last turn as the model wrote it. Parsing it into a message changes its tags and spaces.
        if (written := columns.pop(AS_WRITTEN, None)) and built_in(func):
            columns["completions"] = [own or each for own, each in zip(written, columns["completions"], strict=True)]
        if not isinstance(func, EnvironmentReward):
            columns.pop(OWN_REWARD, None)
        bound = {name: value for name, value in bound_keywords(func).items() if name in settings}
        return settings | self.hooks | columns | bound

    def part(self, positions: Sequence[int]) -> "RewardCall":
        """For a second call, which logs nothing."""
        columns = {name: [values[at] for at in positions] for name, values in self.columns.items()}
        hooks = self.hooks | {"log_metric": unlogged, "log_extra": unlogged}
        return replace(self, columns=columns, origins=[self.origins[at] for at in positions], hooks=hooks)


def call_rewards(funcs: dict[str, RewardFunction], batch: RewardCall, seconds: float) -> dict[str, list[float | None]]:
    """Async functions run side by side. `seconds` limits each call of a user's function; 0 is no limit."""
    started: dict[str, Future] = {}
    rewards = {}
    try:
        for name, func in funcs.items():
            with limited(name, func, batch.origins[0], seconds):
                started[name] = _start(func, batch)
        for name, future in started.items():
            with limited(name, funcs[name], batch.origins[0], seconds):
                error = future.exception()
            if error is not None:
                rewards[name] = _row_by_row(name, funcs[name], batch, error, seconds)
            else:
                rewards[name] = _checked(name, future.result(), batch.origins)
    finally:
        for future in started.values():
            future.cancel()
    return rewards


def unlogged(*args: Any, **kwargs: Any) -> None:
    """A reward written for the trainer may call its logging hooks."""


@contextmanager
def limited(name: str, func: RewardFunction, origin: str, seconds: float) -> Iterator[None]:
    try:
        with deadline(seconds if seconds and not built_in(func) else math.inf):  # ours limit each completion's time
            yield
    except SystemExit as error:  # as from code that the model wrote. It would end the run as if all were well
        raise RewardError(
            f"{origin} or a later row of its batch: the reward `{name}` called exit({error.code!r}). Catch SystemExit "
            "in it, and return a number or None."
        ) from error
    except Overdue as overdue:
        if is_cut_short():
            raise Stopped(f"The run was asked to stop, so the reward `{name}` was interrupted.") from None
        frame = traceback.extract_tb(overdue.__traceback__)[:-1][-1]
        raise RewardError(
            f"{origin} or a later row of its batch: the reward `{name}` did not return within reward_deadline="
            f"{seconds:g} seconds. It was at {frame.filename}, line {frame.lineno}. Give its slow step a time limit, "
            "or raise --reward_deadline."
        ) from None


def _start(func: RewardFunction, batch: RewardCall) -> Future:
    finished: Future = Future()
    try:
        returned = func(**batch.keywords(func))
    except Exception as error:
        finished.set_exception(error)
        return finished
    if inspect.isawaitable(returned):
        return submit(returned, "async rewards")
    finished.set_result(returned)
    return finished


def _row_by_row(
    name: str, func: RewardFunction, batch: RewardCall, error: BaseException, seconds: float
) -> list[float | None]:
    """The function raised on the whole batch. Either one row is to blame, or the fault has passed."""
    places: dict[str, list[int]] = {}
    for at, origin in enumerate(batch.origins):
        places.setdefault(origin, []).append(at)
    rewards: dict[int, float | None] = {}
    for origin, positions in places.items():
        part = batch.part(positions)
        with limited(name, func, origin, seconds):
            again = (future := _start(func, part)).exception()
        if again is not None:
            raise RewardError(f"{origin}: {_describe(name, again, part.keywords(func))}") from again
        rewards |= zip(positions, _checked(name, future.result(), part.origins), strict=True)
    failure = f"{batch.origins[0]} or a later row of its batch: {_describe(name, error, {})}"
    logger.warning(printable(f"{failure}. Called again row by row, it succeeded, and those results are used."))
    return [rewards[at] for at in range(len(rewards))]


def _describe(name: str, error: BaseException, keywords: dict[str, Any]) -> str:
    if isinstance(error, VLMGRPOError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    detail = f" ({frame.filename}, line {frame.lineno})"
    if frame.filename == __file__:
        detail = f". It is called with the keywords {', '.join(keywords)}: take those you need, and **kwargs."
    return f"the reward `{name}` raised {type(error).__name__}: {error}{detail}"


def _checked(name: str, values: Any, origins: list[str]) -> list[float | None]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(origins):
        got = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise RewardError(
            f"The reward `{name}` returned {got} for {len(origins)} completions, from {origins[0]} on. "
            "Return a list with a number or None for each."
        )
    return [checked_reward(name, value, origin) for value, origin in zip(values, origins, strict=True)]


def checked_reward(name: str, value: Any, origin: str) -> float | None:
    try:
        number = math.nan if value is None else math.inf if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.inf
    if abs(number) > LARGEST:
        raise RewardError(
            f"{origin}: the reward `{name}` returned {value!r:.80}. Return None or a finite number, at most "
            f"{LARGEST:g} in size."
        )
    return None if math.isnan(number) else number
