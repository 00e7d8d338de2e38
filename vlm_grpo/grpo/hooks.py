"""Finding and calling an `advantage_func` or a `loss_func`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from vlm_grpo.errors import ConfigError, TrainingError
from vlm_grpo.rewards.registry import load_callable

Hook = TypeVar("Hook", bound=Callable)


def resolve(given: Hook | str, flag: str, built_in: Mapping[str, Hook]) -> Hook:
    if callable(given):
        return given
    if ":" in str(given):
        return load_callable(given, flag)  # type: ignore[return-value]
    if given not in built_in:
        raise ConfigError(f"{flag}={given!r} is not known. Use one of {', '.join(built_in)}, or file.py:function.")
    return built_in[given]


def name_of(hook: Callable) -> str:
    return getattr(hook, "__name__", None) or getattr(getattr(hook, "func", hook), "__name__", type(hook).__name__)


@contextmanager
def blamed(hook: Callable, flag: str, where: str = "") -> Iterator[None]:
    """Any error in the block names the hook."""
    try:
        yield
    except Exception as error:
        raise TrainingError(
            f"The {flag} `{name_of(hook)}` failed{where}. {type(error).__name__}: {error}\n"
            "VLM_GRPO_TRACEBACK=1 shows where."
        ) from error
