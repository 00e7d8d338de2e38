"""What `train`, `sft` and `plan` share: a command line made of dataclasses, and the start and end of a run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGINT
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from transformers import HfArgumentParser
from transformers.integrations import INTEGRATION_TO_CALLBACK
from transformers.training_args import _convert_str_dict

from vlm_grpo.cli.recipes import read_recipes, suggestion, typed_flags
from vlm_grpo.config.policy import RecipeFlag
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import add_flags, flags_of, mapping
from vlm_grpo.report import REPORT_NAME
from vlm_grpo.terminal import library_bars, tell
from vlm_grpo.training.callbacks.stopping import Interrupted
from vlm_grpo.training.inputs import completed
from vlm_grpo.training.sft.config import VLMSFTConfig, with_validation_schedule

MAPPING_OR_FILE = ("deepspeed", "accelerator_config", "fsdp_config")
NEVER_NULL = ("report_to",)  # whatever their types say


class _Parser(HfArgumentParser):
    @staticmethod
    def _parse_dataclass_field(parser: Any, field: Any) -> None:
        if field.name != "tasks":  # which only a recipe has
            HfArgumentParser._parse_dataclass_field(parser, field)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def parse_flags(prog: str, dataclass_types: Sequence[type], argv: Sequence[str], **listing: Any) -> Any:
    """One instance of each dataclass. `listing` is the keywords of `read_flags`."""
    values = completed(read_flags(prog, dataclass_types, argv, **listing))
    if VLMSFTConfig in dataclass_types:
        values = with_validation_schedule(values)
    return tuple(flags_of(kind, values) for kind in dataclass_types)


def read_flags(
    prog: str,
    dataclass_types: Sequence[type],
    argv: Sequence[str],
    first: Sequence[str] = (),
    refused: Callable[[str], str | None] = lambda _: None,
) -> dict[str, Any]:
    """The flags that were given, in `--config RECIPE.yaml` or on the command line, which wins.

    `--help-all` lists the flags in `first` first, and says why any is `refused`.
    """
    parser = _Parser(dataclass_types, prog=prog, usage="%(prog)s [--config RECIPE] [flags]", allow_abbrev=False)
    add_flags(parser, RecipeFlag)
    parser.add_argument("--help-all", "--help_all", action="help", help="Show this message.")
    hints = {name: get_args(hint) for group in dataclass_types for name, hint in get_type_hints(group).items()}
    for flag in parser._actions:
        flag.metavar = flag.metavar or (None if flag.choices else "X")
        if any(dict in (kind, get_origin(kind)) for kind in hints.get(flag.dest, ())):
            flag.type = _mapping_or_file if flag.dest in MAPPING_OR_FILE else _mapping
        if {int, str} <= set(hints.get(flag.dest, ())):
            flag.type = _int_or_auto
        if flag.dest == "report_to":
            flag.choices = ["none", "all", *INTEGRATION_TO_CALLBACK]
        if reason := refused(flag.dest):
            flag.help = f"Not supported: {reason}."
    order = {name: place for place, name in enumerate(first)}
    parser._optionals._group_actions.sort(key=lambda flag: order.get(flag.dest, len(order)))

    for word in parser.parse_known_args(argv)[1][:1]:
        name = word.partition("=")[0]
        raise ConfigError(f"There is no flag {name}. {suggestion(parser, name)}")
    typed = typed_flags(parser, argv)
    nullable = [name for name, kinds in hints.items() if type(None) in kinds and name not in NEVER_NULL]
    return read_recipes(parser, typed.pop("config", []), nullable=nullable, strict=True) | typed


def _int_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def _mapping(text: str) -> dict[str, Any]:
    return _convert_str_dict(mapping(text))  # as Transformers does: "true" is a switch, and "1" a number


def _mapping_or_file(text: str) -> dict[str, Any] | str:
    return _mapping(text) if text.startswith("{") else text


def run_and_report(build: Callable[[], Any], save: Callable[[Any], None], args: Any) -> int:
    """Build a trainer, train, save the model and say where it is. Returns the command's exit status."""
    with library_bars(shown=args.process_index == 0):
        trainer = build()
    with library_bars(shown=False), trainer.checkpoints.locked():
        with suppress(Interrupted):
            trainer.train()
        if signal := trainer.stopping.signal:
            cause, step = "Ctrl-C" if signal == SIGINT else signal.name, trainer.state.global_step
            summary = f"{cause} stopped the run at step {step}. To go on, add --resume_from_checkpoint auto."
        else:
            save(trainer)
            summary = f"Model: {args.output_dir}"
    if trainer.ranks.is_main:
        tell(f"{summary}\nReport: {Path(args.output_dir).resolve() / REPORT_NAME}")
    trainer.ranks.leave_at_exit()
    return 128 + signal if signal else 0  # as a shell would, so that no script takes a stopped run for a finished one
