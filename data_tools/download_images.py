"""Fetch the images that rows give as http or https URLs, and write the rows with their images inside.

python data_tools/download_images.py --dataset_name rows.jsonl --output data/rows.parquet

Finished downloads wait in OUTPUT.downloads until the output is written, so a second run fetches only the rest.
"""

import argparse
import shutil
from pathlib import Path

from datasets import Dataset

from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.images import check_images
from vlm_grpo.data.layouts.image_refs import URL
from vlm_grpo.data.load import scan_train_set
from vlm_grpo.data.rows import ORIGIN, ImageRef
from vlm_grpo.data.screening import Faults, drop_rows, image_paths, refuse_faults, stored_faults
from vlm_grpo.data.store.cache import FAULT
from vlm_grpo.data.store.parquet import embed, write_rows
from vlm_grpo.data.tools.downloads import download_all, local_copy
from vlm_grpo.data.tools.outputs import new_output, refuse_existing
from vlm_grpo.data.tools.prepare import run_tool
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.flags import add_flags, flags_of, whole_number


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_flags(parser, DataArguments)
    parser.add_argument("--output", type=Path, required=True, help="A new Parquet file.")
    parser.add_argument("--workers", type=whole_number(1), default=8, help="Downloads at once (default: 8).")
    parser.add_argument("--timeout", type=whole_number(1), default=60, help="Seconds for one image (default: 60).")
    args = parser.parse_args(argv)
    if args.eval_dataset_name or args.output.suffix != ".parquet":
        raise ConfigError("One run writes one file. Name it --output NAME.parquet, and run again for a validation set.")
    refuse_existing(args.output)
    rows, folder = scan_train_set(flags_of(DataArguments, args)), args.output.with_name(f"{args.output.name}.downloads")
    urls = [path for _, path in image_paths(rows) if URL.match(path)]
    failures = download_all(urls, folder, args.workers, args.timeout)
    faults = image_faults(rows, failures) | stored_faults(rows)
    if not args.skip_bad_rows:
        refuse_faults(faults, len(rows))
    kept = drop_rows(rows.remove_columns(FAULT), faults)

    def embed_copy(ref: ImageRef) -> ImageRef:
        return {"bytes": local_copy(ref["path"], folder).read_bytes(), "path": None} if is_url(ref) else embed(ref)

    with new_output(args.output) as scratch:
        write_rows(kept, scratch, {}, embed_copy)
    shutil.rmtree(folder, ignore_errors=True)
    print(f"{args.output}: {len(kept):,} rows")


def is_url(ref: ImageRef) -> bool:
    return ref["bytes"] is None and bool(URL.match(ref["path"]))


def image_faults(rows: Dataset, failures: dict[str, str]) -> Faults:
    faults = {}
    for index, row in enumerate(rows.select_columns(["images", ORIGIN])):
        failed = [ref["path"] for ref in row["images"] if is_url(ref) and ref["path"] in failures]
        reasons = [f"{url} was not fetched ({failures[url]})." for url in failed]
        try:
            check_images([ref for ref in row["images"] if not is_url(ref)])
        except DataError as error:
            reasons.append(str(error))
        if reasons:
            faults[index] = f"{row[ORIGIN]}: {' Also, '.join(reasons)}"
    return faults


if __name__ == "__main__":
    run_tool(main)
