"""The short `--help` of the commands that take the trainer's flags. Unlike the full list, it needs no torch."""

import argparse
from collections.abc import Sequence

from vlm_grpo.config.policy import RecipeFlag
from vlm_grpo.config.shared import ModelFlags
from vlm_grpo.data import DataArguments
from vlm_grpo.flags import add_flags, declared_in


def answer_help(prog: str, description: str | None, argv: Sequence[str], names: str, *kinds: type) -> None:
    """If `argv` asks for help, list the flags in `names` as the dataclasses `kinds` declare them, and exit."""
    if not {"-h", "--help"} & set(argv):
        return
    usage = "%(prog)s [--config RECIPE] [flags]"
    parser = argparse.ArgumentParser(prog, usage, description, f"`{prog} --help-all` lists every flag.")
    homes = {name: kind for kind in (RecipeFlag, ModelFlags, DataArguments, *kinds) for name in declared_in([kind])}
    for name in ["config", *names.split()]:
        add_flags(parser, homes[name], only=[name])
    parser.parse_args(["--help"])
