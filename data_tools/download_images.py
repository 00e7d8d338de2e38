"""Fetch the images that rows give as http or https URLs, and write the rows with their images inside.

python data_tools/download_images.py --dataset_name rows.jsonl --output data/rows.parquet

Finished downloads wait in OUTPUT.downloads until the output is written, so a second run fetches only the rest.
"""

import argparse
import hashlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from datasets import Dataset
from prepare import run_tool, whole_number
from tqdm import tqdm

from vlm_grpo import __version__
from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.images import check_images
from vlm_grpo.data.layouts.refs import URL
from vlm_grpo.data.limits import MAX_ROW_BYTES
from vlm_grpo.data.load import scan_train_set
from vlm_grpo.data.rows import ORIGIN, Faults, ImageRef, refuse_faults
from vlm_grpo.data.screening import drop_rows, media_paths, stored_faults
from vlm_grpo.data.store.cache import FAULT
from vlm_grpo.data.store.parquet import embed, new_output, refuse_existing, write_rows
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.flags import add_flags, flags_of

ATTEMPTS = 3
PASSING = (408, 429, 500, 502, 503, 504)  # statuses that another attempt may not meet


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
    urls = [path for _, path, kind in media_paths(rows) if kind == "image" and URL.match(path)]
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


def local_copy(url: str, folder: Path) -> Path:
    return folder / hashlib.sha256(url.encode()).hexdigest()[:32]


def download_all(urls: list[str], folder: Path, workers: int, timeout: float) -> dict[str, str]:
    """Fetch each URL that `folder` does not hold yet, and return the reason for each that failed."""
    wanted = [url for url in dict.fromkeys(urls) if not local_copy(url, folder).exists()]
    headers = {"User-Agent": f"vlm-grpo/{__version__}", "Accept-Encoding": "identity"}
    with httpx.Client(headers=headers, timeout=timeout, follow_redirects=True) as client:
        pool = ThreadPoolExecutor(workers)
        try:
            reasons = pool.map(lambda url: _download(client, url, folder, timeout), wanted)
            done = tqdm(zip(wanted, reasons, strict=True), "Downloading", len(wanted), unit=" images", delay=2)
            return {url: reason for url, reason in done if reason}
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every URL


def _download(client: httpx.Client, url: str, folder: Path, timeout: float) -> str | None:
    for attempt in range(ATTEMPTS):
        time.sleep(0.25 * attempt**2)
        try:
            data = _fetch(client, url, timeout)
            check_images([{"bytes": data, "path": url}])
        except httpx.HTTPStatusError as error:
            reason = f"the server answered {error.response.status_code}"
            if error.response.status_code not in PASSING:
                break
        except (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError) as error:
            reason = f"{type(error).__name__}: {error}"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            return str(error)
        else:
            with new_output(local_copy(url, folder)) as scratch:
                scratch.write_bytes(data)
            return None
    return reason


def _fetch(client: httpx.Client, url: str, timeout: float) -> bytes:
    data, deadline = bytearray(), time.monotonic() + timeout
    with client.stream("GET", url) as response:
        response.raise_for_status()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > MAX_ROW_BYTES:
                raise DataError(f"it is over the limit of {MAX_ROW_BYTES // 2**20} MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout(f"not finished in {timeout:g} s")
    return bytes(data)


if __name__ == "__main__":
    run_tool(main)
