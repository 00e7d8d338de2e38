"""What the scripts share: their flags, a seeded split, and a folder of Parquet files."""

import argparse
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from datasets import Dataset

from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.load import load_eval_sets, load_train_set
from vlm_grpo.data.splits import held_out_rows
from vlm_grpo.data.store.parquet import new_output, refuse_existing, write_parquet
from vlm_grpo.errors import ConfigError, VLMGRPOError
from vlm_grpo.flags import add_flags, flags_of
from vlm_grpo.terminal import printable


def tool_parser(description: str | None, validation_size: float = 0) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, DataArguments)
    add = parser.add_argument
    add("--output_dir", type=Path, required=True, help="A new folder, for train.parquet and validation.parquet.")
    add("--validation_size", type=float, help=f"Rows to hold out, or a fraction under 1 (default: {validation_size}).")
    add("--seed", type=int, default=0, help="Seeds the split.")
    add("--max_pixels", type=whole_number(1), help="Shrink larger images to this many pixels.")
    parser.set_defaults(default_validation_size=validation_size)
    return parser


def run_tool(main: Callable[[list[str]], None]) -> None:
    try:
        main(sys.argv[1:])
    except VLMGRPOError as error:
        sys.exit(f"{Path(sys.argv[0]).name}: error: {printable(error)}")


def load_splits(args: argparse.Namespace) -> dict[str, Dataset]:
    """The training rows, and validation rows from --eval_dataset_name or else held out from them."""
    refuse_existing(args.output_dir)
    data = flags_of(DataArguments, args)
    if len(data.eval_dataset_name) + (args.validation_size is not None) > 1:
        raise ConfigError("There is one validation file. Give one --eval_dataset_name, or --validation_size.")
    rows = load_train_set(data)
    if data.eval_dataset_name:
        return {"train": rows, "validation": next(iter(load_eval_sets(data).values()))}
    size = args.default_validation_size if args.validation_size is None else args.validation_size
    return split_rows(rows, size, args.seed) if size else {"train": rows}


def split_rows(rows: Dataset, size: float, seed: int) -> dict[str, Dataset]:
    held_out = held_out_rows(rows, size, seed)
    sides = {"train": sorted(set(range(len(rows))) - set(held_out)), "validation": held_out}
    return {name: rows.select(indices, keep_in_memory=True) for name, indices in sides.items()}


def write_splits(
    splits: Mapping[str, Dataset],
    folder: Path,
    max_pixels: int | None = None,
    columns: Callable[[Dataset], dict[str, list]] | None = None,
) -> None:
    """One file per split. `columns` gives a split's new or changed columns."""
    with new_output(folder) as scratch:
        scratch.mkdir()
        for name, rows in splits.items():
            changed = columns(rows) if columns else None
            write_parquet(rows, scratch / f"{name}.parquet", columns=changed, max_pixels=max_pixels)
    for name, rows in splits.items():
        print(f"{folder / name}.parquet: {len(rows):,} rows")


def graded_by(reward: str) -> Callable[[Dataset], dict[str, list]]:
    """A `grader` column, so that the `accuracy` reward grades these rows rightly in a mix of tasks."""
    return lambda rows: {"grader": [reward] * len(rows)}


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    """An argparse type."""

    def read(text: str) -> int:
        with suppress(ValueError):
            if least <= int(text) and (most is None or int(text) <= most):
                return int(text)
        bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text} is not a whole number {bounds}")

    return read
