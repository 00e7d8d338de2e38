"""From flags to checked data sets. The result depends only on the files, so every rank gets the same rows."""

import logging
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset
from datasets.fingerprint import Hasher

from vlm_grpo.data.arguments import DataArguments
from vlm_grpo.data.files.sources import Shard, find_shards, split_source
from vlm_grpo.data.meanings import READ_AS, decide
from vlm_grpo.data.reading import Reading
from vlm_grpo.data.rows import refuse_faults
from vlm_grpo.data.screening import drop_rows, missing_files, stored_faults, undecodable_rows
from vlm_grpo.data.store.cache import FAULT, cached_notes, cached_rows
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.terminal import printable

Meanings = dict[str, str]  # for each source, the value of READ_AS

logger = logging.getLogger(__name__)


def load_rows(source: Any, *, split: str | None = None, config: str | None = None, **options: Any) -> Dataset:
    """A source, or a list of them, as canonical rows. `options` are fields of `DataArguments`."""
    named = {"dataset_train_split": split, "dataset_config": config}
    options |= {name: value for name, value in named.items() if value}
    return load_train_set(DataArguments(source, **options))


def load_train_set(args: DataArguments) -> Dataset:
    return _screen(scan_train_set(args), args.skip_bad_rows)


def load_eval_sets(args: DataArguments, trained: Meanings | None = None) -> dict[str, Dataset]:
    """`trained` is a finished run's `train_meanings`, for `args` that name no training data."""
    return {name: _screen(rows, args.skip_bad_rows) for name, rows in scan_eval_sets(args, trained=trained).items()}


def train_shards(args: DataArguments) -> list[Shard]:
    if not args.dataset_name:
        raise ConfigError("No data was given. Pass --dataset_name with a file, a folder or a hub name.")
    config, split = args.dataset_config, args.dataset_train_split
    return [shard for source in args.dataset_name for shard in find_shards(source, config, split)]


def scan_train_set(args: DataArguments, warn: bool = True) -> Dataset:
    """Every row, the faulty ones too. Without `warn`, the caller shows the warnings in `cached_notes`."""
    return _scan(train_shards(args), args, warn, {}, flags_must_apply=True)


def train_meanings(args: DataArguments) -> Meanings:
    """What was decided for each training source, which its validation and evaluation follow."""
    return _meanings(scan_train_set(args, warn=False), {})


def scan_eval_sets(args: DataArguments, warn: bool = True, trained: Meanings | None = None) -> dict[str, Dataset]:
    trained = train_meanings(args) if args.dataset_name and args.eval_dataset_name else trained
    trained_on = {split_source(source)[0] for source in args.dataset_name}
    sets = {}
    for entry in args.eval_dataset_name:
        name, source = _name_and_source(entry)
        if name in sets:
            raise ConfigError(f"Two validation sets are called {name}. Name them, as --eval_dataset_name NAME=SOURCE.")
        shares_source = split_source(source)[0] in trained_on
        shards = find_shards(source, args.dataset_config if shares_source or not trained_on else None, None)
        if shares_source and {file for shard in train_shards(args) for file in shard.files()} & {*shards[0].files()}:
            logger.warning("The validation set %s is read from the same files as the training data.", name)
        sets[name] = _scan(shards, args, warn, trained or {}, flags_must_apply=not trained_on)
    return sets


def _name_and_source(entry: str) -> tuple[str, str]:
    if not os.path.exists(entry) and (match := re.fullmatch(r"([\w.-]+)=(.+)", entry)):
        return match[1], match[2]
    source, config, _ = split_source(entry)
    path = Path(os.path.abspath(source))
    stem = path.name.partition(".")[0] if path.is_file() or "*" in path.name else path.name
    return re.sub(r"[^\w.-]+", "_", f"{stem}_{config or ''}").strip("_-.") or "validation", entry


def _scan(shards: list[Shard], args: DataArguments, warn: bool, trained: Meanings, flags_must_apply: bool) -> Dataset:
    rows = cached_rows(Reading(shards, args, flags_must_apply))
    for warning in dict.fromkeys(cached_notes(rows)["warnings"]) if warn else ():
        logger.warning(printable(warning))
    if not len(rows):
        raise DataError(f"{', '.join(shard.name for shard in shards[:5])} holds no rows. Check the path and the split.")
    meanings = _meanings(rows, trained)
    if not (trained or any(meanings.values())):
        return rows
    column = pa.chunked_array(pa.repeat(meanings[source], count) for source, count in cached_notes(rows)["rows"])
    return rows.add_column(READ_AS, column, new_fingerprint=Hasher.hash((rows._fingerprint, meanings)))


def _meanings(rows: Dataset, trained: Meanings) -> Meanings:
    counts = {source: Counter(each) for source, each in cached_notes(rows)["evidence"].items()}
    return {source: trained.get(source, decide(counts[source], trained.values())) for source in counts}


def _screen(rows: Dataset, skip_bad_rows: bool) -> Dataset:
    faults = missing_files(rows) | stored_faults(rows)
    if skip_bad_rows:
        faults |= undecodable_rows(rows, faults)
    else:
        refuse_faults(faults, len(rows))
    return drop_rows(rows.remove_columns(FAULT), faults)
