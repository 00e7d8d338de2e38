"""Teach a small model to count drawn shapes with GRPO, and measure it beside two controls."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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
    _keep_to_one_device()
    with _transformers_quiet():
        return _demo(args)


def _demo(args: DemoFlags) -> int:
    # Imported here, so that --help and a mistyped flag do not wait for torch.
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
    print(
        f"\nAccuracy on {args.held_out_size} held-out pictures (95% interval)\n{result.table()}\n{result.verdict()}\n"
    )
    print(printable(f"The figures are in {folder / RESULT}, and the model in {folder / MODEL}. To see the run, open:"))
    print(printable(write_report([folder])))
    return 0


def _keep_to_one_device() -> None:
    """Transformers would spread one process over every GPU that it sees, which the trainer refuses."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError("The demo is one process. Run `vlm-grpo demo` without a launcher.")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@contextmanager
def _transformers_quiet() -> Iterator[None]:
    """Its warnings about SmolVLM's token ids are harmless, and would be the first thing that a new user reads."""
    from transformers import logging

    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
