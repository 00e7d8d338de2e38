"""The one reader of `--config RECIPE.yaml`. A value in a recipe passes the same checks as its flag."""

import argparse
import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from vlm_grpo.config.tasks import TaskEntry, TaskFlags, checked_tasks
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import Flags, add_flags, flags_of

SWITCH_OR_TEXT = ("scale_rewards", "resume_from_checkpoint", "include_num_input_tokens_seen", "trackio_static_space_id")
TEXT_OR_LIST = ("report_to", "optim_target_modules")
FOR_THE_REWARDS = ("reward_weights", "accuracy_reward")
FOR_THE_PLAN = ("gpus", "ranks", "machines", "gpu_memory_gb")


def parse_command(
    kind: type[Flags],
    prog: str,
    description: str | None,
    argv: Sequence[str],
    usage: str | None = None,
    ignored: Collection[str] = (),
) -> tuple[Flags, dict[str, Any]]:
    """A command's flags, and those that were typed. A recipe's keys are left out if `ignored`, or not among them."""
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog, usage, description, formatter_class=formatter, allow_abbrev=False)
    add_flags(parser, kind)
    typed = typed_flags(parser, argv)
    if "reward_funcs" in typed:
        ignored = (*ignored, *FOR_THE_REWARDS)
    recipe = read_recipes(parser, typed.get("config", []), ignored)
    return flags_of(kind, recipe | typed), typed


def typed_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    """The flags on the command line, without the defaults."""
    unset = argparse.Namespace(**{action.dest: None for action in parser._actions})
    return {name: value for name, value in vars(parser.parse_args(argv, unset)).items() if value is not None}


def read_recipes(
    parser: argparse.ArgumentParser,
    paths: Iterable[str],
    ignored: Collection[str] = (),
    nullable: Collection[str] = ("max_prompt_length",),
    strict: bool = False,
) -> dict[str, Any]:
    """The recipes' values for the parser's flags; a later recipe wins. With `strict`, every key must be usable.

    `nullable` names the flags that take null although their default is something else.
    """
    values: dict[str, Any] = {}
    for path in paths:
        values |= _values(parser, _root(path), path, ignored, nullable, strict)
    return values


def _values(
    parser: argparse.ArgumentParser,
    mapping: yaml.MappingNode,
    path: str,
    ignored: Collection[str],
    nullable: Collection[str],
    strict: bool,
) -> dict[str, Any]:
    flags = {action.dest: action for action in reversed(parser._actions) if action.dest not in ("help", "config")}
    values: dict[str, Any] = {}
    for name, node, place in _entries(mapping, path):
        if name == "tasks" and "reward_funcs" in flags and "config" in (action.dest for action in parser._actions):
            values[name] = _tasks(node, path, place)
            continue
        if name not in flags and strict:
            raise ConfigError(f"{place} has the unknown key {name}. {suggestion(parser, name)}")
        if name not in flags or name in ignored:
            continue
        flag = flags[name]
        try:
            value = _read(node, flag)
        except (ValueError, TypeError, RecursionError, argparse.ArgumentTypeError, yaml.YAMLError) as error:
            raise ConfigError(f"{place}, {name}: {error}.") from error
        if value is not None or flag.default is None or name in nullable:
            values[name] = value
        elif flag.default is False or flag.default == []:
            values[name] = flag.default
        elif strict or flag.default is True:
            raise ConfigError(f"{place}, {name}: there is no value. Give one, or remove the line.")
    return values


def _tasks(node: yaml.Node, path: str, place: str) -> list[TaskEntry]:
    if not isinstance(node, yaml.SequenceNode) or not all(isinstance(item, yaml.MappingNode) for item in node.value):
        raise ConfigError(f"{place}: tasks must be a list, each item with a name, a dataset_name and any other flags.")
    parser = argparse.ArgumentParser("vlm-grpo check")  # which has the flags that a task may set
    add_flags(parser, TaskFlags)
    return checked_tasks([_values(parser, item, path, (), (), strict=True) for item in node.value])


def suggestion(parser: argparse.ArgumentParser, name: str) -> str:
    if name.lstrip("-") in FOR_THE_PLAN:
        return (
            "Only `vlm-grpo plan` takes it. To train on N GPUs, drop it and start with `torchrun --nproc_per_node N -m "
            "vlm_grpo` in place of `vlm-grpo`."
        )
    close = difflib.get_close_matches(name.lstrip("-"), {action.dest for action in parser._actions}, n=2, cutoff=0.7)
    return f"Did you mean {' or '.join(close)}?" if close else f"See `{parser.prog} --help`."


def _root(path: str) -> yaml.MappingNode:
    """Nodes and not values, since a node keeps the text that was written, and YAML guesses its type wrongly."""
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"Cannot read the recipe {path}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"Cannot read the recipe {path}: {error}") from error
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"The recipe {path} holds no flags. Write one per line, such as `learning_rate: 1e-6`.")
    return root


def _entries(flags: yaml.MappingNode, path: str) -> Iterator[tuple[str, yaml.Node, str]]:
    own = [str(key.value).replace("-", "_") for key, _ in flags.value]
    if twice := sorted({name for name in own if own.count(name) > 1}):
        raise ConfigError(f"The recipe {path} sets {', '.join(twice)} more than once. Keep one line for each.")
    try:
        yaml.SafeLoader("").flatten_mapping(flags)  # `<<: *shared`
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"Cannot read the recipe {path}: {error}") from error
    for key, node in flags.value:
        yield str(key.value).replace("-", "_"), node, f"Line {key.start_mark.line + 1} of {path}"


def _read(node: yaml.Node, flag: argparse.Action) -> Any:
    if isinstance(node, yaml.MappingNode):
        if _takes_mapping(flag):
            return _guess(node)
        raise ValueError("this flag takes no mapping. If the value is text, put it in quotes")
    if isinstance(node, yaml.SequenceNode):
        if flag.nargs != "+" and flag.dest not in TEXT_OR_LIST:
            raise ValueError("this flag takes one value, not a list. If the value is text, put it in quotes")
        if any(not isinstance(item, yaml.ScalarNode) or _guess(item) is None for item in node.value):
            raise ValueError("each item of the list must be one value. If an item is text, put it in quotes")
        return [_scalar(item, flag) for item in node.value]
    if _guess(node) is None or (_guess(node) is False and _takes_mapping(flag)):  # `deepspeed: no` names no file
        return None
    value = _scalar(node, flag)
    return [value] if flag.nargs == "+" and value is not None else value


def _takes_mapping(flag: argparse.Action) -> bool:
    with suppress(ValueError, TypeError, argparse.ArgumentTypeError):
        return isinstance(_convert("{}", flag), dict)
    return False


def _scalar(node: yaml.Node, flag: argparse.Action) -> Any:
    """The text as the flag would read it, or failing that the same value in the flag's spelling."""
    text, guess = node.value, _guess(node)
    if flag.dest in SWITCH_OR_TEXT:
        return guess if isinstance(guess, bool) else text
    whole = isinstance(guess, float) and guess.is_integer()
    for spelling in [text, *(["no", "none"] if guess is False else [str(int(guess) if whole else guess)])]:
        with suppress(ValueError, TypeError, argparse.ArgumentTypeError):
            value = _convert(spelling, flag)
            # `system_prompt: false` turns it off, while `dataset_config: no` is Norwegian.
            return None if guess is False and value in ("false", "False", "FALSE") and flag.default is None else value
    return _convert(text, flag)


def _convert(text: str, flag: argparse.Action) -> Any:
    try:
        value = flag.type(text) if callable(flag.type) else text
    except ValueError:
        wanted = "a number" if flag.type is float else "a whole number" if flag.type is int else "a valid value"
        raise ValueError(f"{text!r} is not {wanted}") from None
    if flag.choices and value not in flag.choices:
        raise ValueError(f"{text!r} is not one of: {', '.join(map(str, flag.choices))}")
    return value


def _guess(node: yaml.Node) -> Any:
    """YAML's own reading, except that 1e-3 is a number, None is null and a date is text."""
    if isinstance(node, yaml.MappingNode):
        yaml.SafeLoader("").flatten_mapping(node)
        return {key.value: _guess(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_guess(item) for item in node.value]
    if node.tag.endswith((":timestamp", ":value")):
        return node.value
    if isinstance(node, yaml.ScalarNode) and node.style is None and node.tag.endswith(":str"):
        with suppress(ValueError):
            return None if node.value == "None" else float(node.value) if node.value[-1:].isdigit() else node.value
    return yaml.SafeLoader("").construct_object(node)
