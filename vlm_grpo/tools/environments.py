"""The tools of one kind of episode, and a pool of its environments. As in TRL, each is built once and reset often."""

import inspect
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vlm_grpo.errors import ConfigError, Stopped, VLMGRPOError
from vlm_grpo.rewards.event_loop import submit
from vlm_grpo.tools.workers import Call, ToolThread, ToolTimeout
from vlm_grpo.tools.zoom import Zoom

Tool = Callable[..., object]
Schema = dict[str, Any]  # of a tool, in JSON

NOT_TOOLS = ("reset", "get_reward")


class ToolError(VLMGRPOError):
    """A user's environment could not be set up or scored, or a tool returned what the model cannot be given."""


@dataclass(eq=False)
class Seat:
    """What one episode at a time uses. With plain tools alone, it has no environment."""

    worker: ToolThread
    environment: Any = None


class Kind:
    def __init__(self, functions: Sequence[Tool], factory: Call | None) -> None:
        """It builds the first environment, to learn its tools."""
        self._functions, self._factory = functions, factory
        self._idle: deque[Seat] = deque()
        try:
            with suppress(ValueError):  # a class written in C
                inspect.signature(factory or object).bind()
        except TypeError as error:
            raise ConfigError(
                f"The environment {getattr(factory, '__name__', 'factory')} is {error}. It is built with none, "
                "so give that a default. A function that the model should call goes in --tools."
            ) from None
        seat = submit(self.take(0), "episodes").result()
        self.type, self.zooms = type(seat.environment), isinstance(seat.environment, Zoom)
        if factory and not callable(getattr(seat.environment, "reset", None)):
            raise ConfigError(
                f"The environment {self.type.__name__} has no `reset`. Add `def reset(self, **row)`. If it is a plain "
                "function that the model should call, pass it as one of the tools."
            )
        self.has_reward = callable(getattr(seat.environment, "get_reward", None))
        self.schemas = [_schema(tool) for tool in self.tools(seat)]
        self.names = [schema["function"]["name"] for schema in self.schemas]
        if twice := sorted({name for name in self.names if self.names.count(name) > 1}):
            raise ConfigError(f"Two tools are named {twice[0]}. Rename one, or leave it out.")
        self._idle.append(seat)

    def tools(self, seat: Seat) -> list[Tool]:
        # They are listed on the class, since listing them on the object would run its properties.
        names = [name for name, _ in inspect.getmembers(type(seat.environment), inspect.isfunction)]
        return [*self._functions, *(getattr(seat.environment, n) for n in names if n not in NOT_TOOLS and n[0] != "_")]

    async def take(self, seconds: float) -> Seat:
        with suppress(IndexError):
            return self._idle.popleft()
        seat = Seat(ToolThread())
        if self._factory is not None:
            seat.environment = await must_work(seat.worker, self._factory, seconds, "Building the environment")
        return seat

    def lend(self, seat: Seat) -> Seat:
        """A copy, for the rewards. The seat is free once that is gone, unless an overdue call may still be using it."""
        lease = replace(seat)
        if not seat.worker.was_overdue:
            weakref.finalize(lease, self._idle.append, seat)
        return lease


async def must_work(worker: ToolThread, function: Call, seconds: float, what: str) -> object:
    """For a call whose failure the model cannot be told about."""
    try:
        return await worker.call(function, seconds)
    except ToolTimeout:
        raise ToolError(f"{what} took over tool_timeout={seconds:g} seconds. Speed it up, or raise that.") from None
    except Stopped:
        raise
    except Exception as error:
        raise ToolError(f"{what} raised {describe(error)}") from error


def describe(error: BaseException) -> str:
    from trl.trainer.utils import redact_secrets  # trackers upload what is printed

    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames and frames[-1].name != "_run" else ""
    return f"{type(error).__name__}: {redact_secrets(str(error))}{place}"


def _schema(tool: Tool) -> Schema:
    from transformers.utils import get_json_schema

    name = getattr(tool, "__name__", None)
    if name is None:
        raise ConfigError(f"The tool {tool!r:.80} has no name. Give a function or a method.")
    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ConfigError(
            f"The tool `{name}` cannot be described to the model: {str(error).rstrip('.!')}. Give each argument a "
            "type, and a line under `Args:` in the docstring. Start the name of a method that is no tool with _."
        ) from error
