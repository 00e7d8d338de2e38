"""Teach a small model to count drawn shapes with GRPO, and measure it beside two controls."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.demo.folder import MODEL, RESULT, make_room
from vlm_grpo.demo.shapes import COUNTS, QUESTION
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import at_least, between, flag
from vlm_grpo.terminal import printable


@dataclass
class DemoFlags:
    output_dir: Path = flag(Path("vlm-grpo-demo"), "An earlier demo there moves to a subfolder.")
    seed: int = flag(0, "Seeds the pictures and the training.", between(0, 2**32 - 1))
    max_steps: int = flag(30, "GRPO updates, of 8 pictures each.", at_least(1))
    held_out_size: int = flag(100, "Pictures to measure on.", at_least(len(COUNTS)))
    model_name_or_path: str = flag("HuggingFaceTB/SmolVLM-256M-Instruct", "A vision-language model.")


def main(argv: list[str]) -> int:
    args, _ = parse_command(DemoFlags, "vlm-grpo demo", __doc__, argv)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError("The demo is one process. Run `vlm-grpo demo` without a launcher.")
    from transformers import logging  # only now, so that --help and a mistyped flag do not wait for torch

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # its warnings about SmolVLM's token ids are harmless, and would be read first
        return _demo(args)


def _demo(args: DemoFlags) -> int:
    from vlm_grpo.demo.run import run_demo
    from vlm_grpo.families import family_from_pretrained
    from vlm_grpo.report import write_report

    model, folder = args.model_name_or_path, args.output_dir
    if not family_from_pretrained(model).has_tower:
        raise ConfigError(f"{model} takes no images. Give --model_name_or_path a vision-language model.")
    if earlier := make_room(folder):
        print(printable(f"The earlier demo is now in {earlier}."))
    print(f'{printable(model)} is shown {COUNTS[0]} to {COUNTS[-1]} drawn shapes and asked: "{QUESTION}"', flush=True)

    result = run_demo(model, folder, args.max_steps, args.held_out_size, args.seed)
    result.write(folder / RESULT, model=model, seed=args.seed, steps=args.max_steps, held_out_size=args.held_out_size)
    print(f"\nAccuracy on {args.held_out_size} held-out pictures (95% interval)")
    print(f"{result.table()}\n{result.verdict()}\n")
    print(printable(f"The figures are in {folder / RESULT}, and the model in {folder / MODEL}. To see the run, open:"))
    print(printable(write_report([folder])))
    return 0
