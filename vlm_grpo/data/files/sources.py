"""From what `--dataset_name` says to the files or tables that hold the rows."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import datasets
from datasets import Dataset

from vlm_grpo.data.files.arrow import read_dataset
from vlm_grpo.data.files.formats import FORMATS, WORKBOOK, file_format, read_path, reading
from vlm_grpo.data.files.text import Warn
from vlm_grpo.data.layouts.names import QUESTION_NAMES, plain_name
from vlm_grpo.data.rows import RawRow
from vlm_grpo.errors import DataError

Split = TypeVar("Split")

NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
OTHER_SHEETS = (".xls", ".xlsb", ".ods", ".numbers")  # never read
SFT_FILE = "sft.parquet"  # data_tools/trance.py writes it beside the splits
HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
HUB_NAME = re.compile(r"\w[\w.-]*(?:/[\w.-]+)?")
PEEKED = 50  # files that may hold no rows, such as one of annotations for each image
HASHED_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Shard:
    """A file, or a table that `datasets` has loaded."""

    name: str  # as messages call it
    folder: str  # where its relative image paths start
    content: Path | Dataset
    sheet: str | None = None  # of a workbook
    source: str = ""  # the same for the splits of one data set

    def rows(self, named: frozenset[str], encoding: str | None, warn: Warn) -> Iterator[RawRow]:
        if isinstance(self.content, Dataset):
            return read_dataset(self.content, named)
        return read_path(self.content, named, encoding, warn, self.sheet)

    def files(self) -> list[Path]:
        if isinstance(self.content, Path):
            return [self.content]
        return [Path(file["filename"]) for file in self.content.cache_files]

    def state(self) -> list[Any]:
        """Changes whenever the rows do. Clocks are coarse, so the start of each file is hashed too."""
        state: list[Any] = [self.name, self.folder, self.source, getattr(self.content, "_fingerprint", None)]
        for path in self.files():
            with path.open("rb") as file:
                stat = os.fstat(file.fileno())
                state += [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
                state += [str(path.resolve()), hashlib.sha256(file.read(HASHED_BYTES)).hexdigest()]
        return state


def split_source(source: str) -> tuple[str, str | None, str | None]:
    """`NAME[:CONFIG][@SPLIT]`. A path that exists is taken whole, whatever it holds."""
    name, config, split = os.path.expanduser(source), None, None
    if not os.path.exists(name) and (match := re.fullmatch(r"(.+)@([^/@]+)", name)):
        name, split = match.groups()
    if not os.path.exists(name) and (match := re.fullmatch(r"(.+):([^/\\:]+)", name)):
        name, config = match.groups()
    return name, config, split


def find_shards(source: str, config: str | None, split: str | None) -> list[Shard]:
    """`config` and `split` hold unless the source names its own. No split at all means the held-out one."""
    name, own_config, _ = split_source(source)
    place = name if HUB_NAME.fullmatch(name) and not os.path.exists(name) else os.path.abspath(name)
    key = re.sub(rf"(?<![a-z])(?:train(?:ing)?|{'|'.join(HELD_OUT)})(?![a-z])", "*", f"{place}:{own_config or config}")
    return [replace(shard, source=key) for shard in _shards(source, config, split)]


def _shards(source: str, config: str | None, split: str | None) -> list[Shard]:
    name, own_config, own_split = split_source(source)
    path, config, split = Path(name), own_config or config, own_split or split
    if path.is_dir():
        return _folder_shards(path, config, split, is_chosen=bool(own_split))
    files = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(name, recursive=True))]
    if len(files) == 1 and file_format(files[0]) in WORKBOOK and (sheet := own_split or own_config):
        return [replace(_file_shard(files[0]), name=f"{files[0]}@{sheet}", sheet=sheet)]
    if files and (own_split or own_config):
        raise DataError(f"{source}: a file has no splits or configurations. Pass {name} alone.")
    if files:
        return [_file_shard(file) for file in files]
    if file_format(path) in FORMATS or not HUB_NAME.fullmatch(name):
        raise DataError(f"{name} does not exist (the working folder is {os.getcwd()}). Correct the path.")
    return [_hub_shard(name, config, split, os.getcwd())]


def _file_shard(path: Path) -> Shard:
    if file_format(path) not in (*FORMATS, ".txt") or not path.is_file():
        raise DataError(f"{path} is none of {', '.join(FORMATS)}. Save a spreadsheet as .xlsx, and unpack an archive.")
    return Shard(str(path), os.path.abspath(path.parent), path)


def _folder_shards(folder: Path, config: str | None, split: str | None, is_chosen: bool) -> list[Shard]:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return [_saved_shard(folder, split)]
    card = folder / "README.md"
    if card.is_file() and re.search(r"^configs:", card.read_text(errors="replace"), re.MULTILINE):
        return [_hub_shard(str(folder), config, split, os.path.abspath(folder))]
    if config and not (folder / config).is_dir():
        raise DataError(f"{folder} has no configuration {config}. Leave it out, or name one of its subfolders.")
    folder = folder / config if config else folder
    split_of = {file: _split_of(str(file.relative_to(folder)), split) for file in _data_files(folder)}
    splits: dict[str, list[Path]] = {}
    for file in _preferred(list(split_of)):
        splits.setdefault(split_of[file], []).append(file)
    if not splits:
        raise DataError(
            f"{folder} holds no data file. An image folder needs a metadata.jsonl or metadata.csv with the columns "
            "file_name, question and answer."
        )
    unsplit = list(splits) == [""] and split in (None, "train")
    files = splits[""] if unsplit else _choose_split(str(folder), {k: v for k, v in splits.items() if k}, split)
    # A file that names no split would be training data if it were alone.
    alike = {"", "train"} if split_of[files[0]] in ("", "train") and not is_chosen else {split_of[files[0]]}
    more = [file for file in split_of if split_of[file] in alike and file not in files and file.name != SFT_FILE]
    if any(_holds_rows(file, like=files[0]) for file in more[:PEEKED]):
        files = sorted(files + [file for file in more if _holds_rows(file, like=files[0])])
    stems = {str(file).lower().removesuffix(".gz").removesuffix(file_format(file)) for file in files}
    if len(stems) < len(files) or len({split_of[file] for file in files}) > 1:
        raise DataError(
            f"It is not clear which files of {folder} are meant, since some may be copies or another split: "
            f"{', '.join(map(str, files[:8]))}. Name each in place of the folder, as in --dataset_name FILE FILE."
        )
    return list(map(_file_shard, files))


def _holds_rows(path: Path, like: Path) -> bool:
    """A folder may hold settings or annotations too. A file that cannot be read is reported."""
    columns = []
    for file in (path, like):
        with reading(f"{file} (to leave it out, name the files in place of their folder)"):
            first = next(_file_shard(file).rows(frozenset(), None, lambda _: None), RawRow({}))
        columns.append(set(map(plain_name, first.values)))
    return columns[0] == columns[1] or bool(columns[0] & QUESTION_NAMES - {"text", "input"})


def _split_of(path: str, wanted: str | None) -> str:
    """The split that a file's path names: the one asked for if it is an unusual one, else the last usual word."""
    usual = ("train", *HELD_OUT)
    if wanted and wanted not in usual and re.search(rf"(?<![^\W_]){re.escape(wanted)}(?![^\W_])", path):
        return wanted
    words = re.split(r"[^a-z]+", path.lower().replace("training", "train"))
    return next((word for word in reversed(words) if word in (*usual, "testmini", "testdev")), "")


def _data_files(folder: Path) -> list[Path]:
    found, kinds = [], (*FORMATS, *OTHER_SHEETS)
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        names = [name for name in files if name.lower().removesuffix(".gz").endswith(kinds)]
        found += [Path(parent, name) for name in names if not name.startswith((".", "~$")) and name not in NOT_ROWS]
    return sorted(found)


def _preferred(files: list[Path]) -> list[Path]:
    found = [file for file in files if file_format(file) not in OTHER_SHEETS]
    metadata = [file for file in found if file.name.lower().startswith("metadata.") and file_format(file) != ".json"]
    # A workbook beside other data is usually what that was exported from.
    return metadata or [file for file in found if file_format(file) not in WORKBOOK] or found


def _choose_split(name: str, splits: Mapping[str, Split], split: str | None) -> Split:
    wanted = (*HELD_OUT, *(splits if len(splits) == 1 else ())) if split is None else (split,)
    for candidate in wanted:
        if candidate in splits:
            return splits[candidate]
    missing, found = split or "validation or test", ", ".join(splits) or "none"
    raise DataError(f"{name} has no {missing} split. Splits found: {found}. Choose one as {name}@SPLIT.")


def _saved_shard(folder: Path, split: str | None) -> Shard:
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise DataError(f"{folder} is not a whole save_to_disk folder ({error}). Save or copy it again.") from error
    if isinstance(saved, Dataset):
        saved = {split or "train": saved} if split in (None, "train", saved.split) else {"train": saved}
    return Shard(str(folder), os.path.abspath(folder), _choose_split(str(folder), saved, split))


def _hub_shard(name: str, config: str | None, split: str | None, folder: str) -> Shard:
    try:
        loaded = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the hub client, the network and each format raise their own types
        what = "cannot be loaded" if os.path.isdir(name) else "is not a local path, and the hub did not give it"
        raise DataError(f"{name} {what} ({error}). Check the name, as NAME[:CONFIG][@SPLIT].") from error
    return Shard(f"{name}@{split}" if split else name, folder, loaded if split else _choose_split(name, loaded, None))
