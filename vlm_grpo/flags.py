"""The one way to declare a flag: a dataclass field that carries its help, its check and its rule for a resume."""

import argparse
import enum
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from numbers import Real
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from vlm_grpo.errors import ConfigError

Flags = TypeVar("Flags")


class OnResume(enum.Flag):
    """What it means if a flag differs from the checkpoint's."""

    RESAMPLES = 0  # it takes effect, and rollouts that were sampled under the old value are not trained on
    HARMLESS = enum.auto()  # it takes effect, and unused rollouts stay valid
    IGNORED = enum.auto()  # it is no part of the run: it says how to start, or follows from other flags
    FIXED = enum.auto()  # refused: the saved weights or optimiser state fit only the old value
    REORDERS = enum.auto()  # the saved position in the data holds only for the old value
    REBATCHES = enum.auto()  # the steps taken would stand for another share of an epoch
    RESCORES = enum.auto()  # the best validation score so far cannot be compared with later ones
    SCREENS = enum.auto()  # with skip_bad_rows, it decides which rows are dropped


RESAMPLES, HARMLESS, IGNORED, FIXED, REORDERS, REBATCHES, RESCORES, SCREENS = OnResume.__members__.values()


@dataclass(frozen=True)
class Check:
    holds: Callable[[Any], bool]
    wanted: str  # completes "it must be ..."


@dataclass(frozen=True)
class Rule:
    check: Check | None = None  # of any value but None
    on_resume: OnResume = RESAMPLES
    unsupported: str | None = None  # why an inherited flag must keep its default

    def apply(self, declared: Field, flags: object) -> None:
        name, value = declared.name, getattr(flags, declared.name)
        if self.unsupported and value != declared.default and value != []:
            raise ConfigError(f"{name}={value!r} is not supported: {self.unsupported}. Drop the flag.")
        if self.check and value is not None and not self.check.holds(value):
            raise ConfigError(f"{name}={value!r} cannot work: it must be {self.check.wanted}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real)


def at_least(least: float) -> Check:
    return Check(lambda value: _is_number(value) and value >= least, f"{least:g} or more")


def between(least: float, most: float) -> Check:
    return Check(lambda value: _is_number(value) and least <= value <= most, f"from {least:g} to {most:g}")


def one_of(*choices: str) -> Check:
    return Check(lambda value: value in choices, f"one of: {', '.join(choices)}")


POSITIVE = Check(lambda value: _is_number(value) and 0 < value < float("inf"), "above 0")
SHARE = Check(lambda value: _is_number(value) and 0 < value <= 1, "above 0 and at most 1")
RULES: dict[Field, Rule] = {}  # not in a field's metadata, all of which HfArgumentParser hands to argparse


def flag(default: Any, text: str, check: Check | None = None, on_resume: OnResume = RESAMPLES, **options: Any) -> Any:
    """`options` go to argparse, such as `choices`, which are also checked. Also `aliases`, and `positional`."""
    initial: dict[str, Any] = {"default_factory": default.copy} if isinstance(default, list) else {"default": default}
    made = field(**initial, metadata={"help": text, **options})
    RULES[made] = Rule(one_of(*options["choices"]) if "choices" in options else check, on_resume)
    return made


def check_flags(flags: Any) -> None:
    """Refuse any value that fails the check that it was declared with."""
    for declared in fields(flags):
        if declared in RULES:
            RULES[declared].apply(declared, flags)


def flags_of(kind: type[Flags], source: object) -> Flags:
    """The checked dataclass, from a mapping that has some of its flags, or any object that has them as attributes."""
    names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    given = source if isinstance(source, Mapping) else {n: getattr(source, n) for n in names if hasattr(source, n)}
    flags = kind(**{name: given[name] for name in names if name in given})
    check_flags(flags)
    return flags


def declared_in(kinds: Iterable[type]) -> dict[str, Field]:
    """By name. A later dataclass wins."""
    return {each.name: each for kind in kinds for each in fields(kind) if each in RULES}


def add_flags(parser: argparse.ArgumentParser, kind: type, only: Collection[str] | None = None) -> None:
    """As `HfArgumentParser` does, without importing Transformers."""
    hints = get_type_hints(kind)
    for name, declared in declared_in([kind]).items():
        if only is not None and name not in only:
            continue
        options = _parsing(hints[name]) | dict(declared.metadata)
        default = declared.default if declared.default_factory is MISSING else declared.default_factory()
        options["help"] = _with_default(options["help"], default).replace("%", "%%")
        if options.pop("positional", False):
            parser.add_argument(name, **options)
        else:
            names = [name, *options.pop("aliases", ())]
            spellings = dict.fromkeys(f"--{word}" for each in names for word in (each, each.replace("_", "-")))
            options.setdefault("metavar", None if "choices" in options else "X")
            parser.add_argument(*spellings, default=default, **options)


def _with_default(text: str, default: object) -> str:
    """A flag's help, and its default if that says anything."""
    shown = " ".join(default) if isinstance(default, list) else default
    return text + ("" if shown is None or shown is False or shown == "" else f" Default: {shown}.")


def _parsing(hint: Any) -> dict[str, Any]:
    kind = hint if get_origin(hint) in (None, list, dict) else get_args(hint)[0]  # the first of a union
    if get_origin(kind) is list:
        return {"type": get_args(kind)[0], "nargs": "+"}
    if dict in (kind, get_origin(kind)):
        return {"type": mapping}
    return {"type": truth, "nargs": "?", "const": True} if kind is bool else {"type": kind}


def truth(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "yes", "1")


def mapping(text: str) -> dict[str, Any]:
    """The type of a flag that takes a JSON object, or in a recipe a YAML mapping."""
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f'{text!r} is not a JSON object, such as {{"name": 1}}')
