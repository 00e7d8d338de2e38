"""The flags that say which data to read, and how."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial

from vlm_grpo.data.files.text import check_encoding
from vlm_grpo.data.layouts.choice_golds import GOLD_FORMATS
from vlm_grpo.data.layouts.columns import PATTERN_FIELD, ColumnFlags
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import HARMLESS, SCREENS, check_flags, flag

data_flag = partial(flag, on_resume=HARMLESS)  # a resume compares the rows themselves


@dataclass
class DataArguments:
    """Where the rows are. The column flags are needed only where the names are not recognised."""

    dataset_name: list[str] = data_flag([], "Files, globs, folders or Hub names (NAME[:CONFIG][@SPLIT]) to train on.")
    dataset_config: str | None = data_flag(None, "The configuration, for a Hub data set that has several.")
    dataset_train_split: str = data_flag("train", "The split to train on, where a source has splits and names none.")
    eval_dataset_name: list[str] = data_flag([], "Validation sets, each [NAME=]SOURCE, reported one by one.")
    image_column: str | None = data_flag(None, "The column of images; several as `before,after`; `none` for text only.")
    problem_column: str | None = data_flag(None, "The column of questions.")
    solution_column: str | None = data_flag(None, "The column of reference answers, nested as `a.b`; or `none`.")
    image_root: str | None = data_flag(None, "Where relative image and video paths start (default: beside the data).")
    skip_bad_rows: bool = flag(
        False, "Decode every image and video first, then drop and list unusable rows.", on_resume=HARMLESS | SCREENS
    )
    encoding: str | None = data_flag(None, "The encoding of JSON and CSV files, such as gbk (default: guessed).")
    options_column: str | None = data_flag(None, "The column of a question's options; several as `A,B,C`; or `none`.")
    answers_column: str | None = data_flag(None, "The column that lists several accepted answers; or `none`.")
    gold_format: str | None = data_flag(
        None,
        "How a reference names its option: by its letter, its text, or its place from 0 or 1 (default: as rows show).",
        choices=GOLD_FORMATS,
    )
    image_pattern: str | None = data_flag(None, "The image's path, made from other columns, as in `{id:012}.jpg`.")
    video_column: str | None = data_flag(None, "The column of videos; several as `first,second`; or `none`.")
    video_pattern: str | None = data_flag(None, "The video's path, made from other columns, as in `{video_id}.mp4`.")

    def __post_init__(self) -> None:
        self.dataset_name = _as_list(self.dataset_name)
        self.eval_dataset_name = _as_list(self.eval_dataset_name)
        self.image_root = os.fspath(self.image_root) if self.image_root else None
        check_encoding(self.encoding)
        check_flags(self)
        for kind in ("image", "video"):
            pattern = getattr(self, f"{kind}_pattern")
            if pattern and (getattr(self, f"{kind}_column") or not PATTERN_FIELD.search(pattern)):
                raise ConfigError(f"{kind}_pattern needs a column in braces, as in {{id}}.ext, and no {kind}_column.")

    @property
    def columns(self) -> ColumnFlags:
        return ColumnFlags(**{role.name: getattr(self, flag_name(role.name)) for role in fields(ColumnFlags)})


def flag_name(role: str) -> str:
    return role if role.endswith("_pattern") else f"{role}_column"


def _as_list(sources: str | os.PathLike[str] | Sequence[str] | None) -> list[str]:
    """A recipe or a script may give one source without a list around it."""
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else list(map(os.fspath, sources or []))
