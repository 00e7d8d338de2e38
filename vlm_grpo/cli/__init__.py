"""The `vlm-grpo` command. Each subcommand is a module here with a `main(argv) -> int`, imported when it is chosen."""

import argparse
import os
import signal
import sys
import time
from importlib import import_module

from vlm_grpo import __version__
from vlm_grpo.errors import VLMGRPOError
from vlm_grpo.imports import heavy_imports
from vlm_grpo.terminal import tell

PATIENCE = 15  # seconds. Most errors are raised on every rank, and the launcher ends the rest once the first has gone.
COMMANDS = {
    "train": "train a model with GRPO",
    "sft": "warm-start a model on worked answers",
    "eval": "measure a checkpoint, with controls",
    "compare": "say whether one evaluation beats another",
    "export": "write a run's model for use elsewhere, with its adapter merged",
    "score": "grade a file of completions",
    "plan": "say whether a run fits in memory, before it starts",
    "check": "find every fault in a data set",
    "report": "write a page that shows a run",
    "demo": "watch a small model learn from pictures",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="vlm-grpo",
        usage="vlm-grpo COMMAND [flags]",
        description="GRPO for vision-language models.\n\ncommands:\n"
        + "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items()),
        epilog="`vlm-grpo COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help=argparse.SUPPRESS)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    try:
        with heavy_imports():
            module = import_module(f"vlm_grpo.cli.{command}")
        return module.main(argv[1:])
    except VLMGRPOError as error:
        if os.environ.get("VLM_GRPO_TRACEBACK"):
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(PATIENCE)
        tell("\n".join([f"vlm-grpo {command}: error: {error}", *getattr(error, "__notes__", ())]))
        return 1
    except KeyboardInterrupt:
        tell(f"vlm-grpo {command}: interrupted")
        return 128 + signal.SIGINT
