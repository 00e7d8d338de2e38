"""The flags that say which data to read, and how."""

import os
from dataclasses import dataclass, field
from typing import Any


def _flag(text: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class DataArguments:
    """Where the rows are. The column flags are needed only where the names are not recognised."""

    dataset_name: list[str] = field(
        default_factory=list,
        metadata={"help": "Training data: files, globs, folders or hub names (NAME[:CONFIG][@SPLIT]), to be mixed."},
    )
    dataset_config: str | None = _flag("The configuration of the training data, for a hub data set that has several.")
    dataset_train_split: str = _flag("The split to train on, where a source has splits and names none.", "train")
    eval_dataset_name: list[str] = field(
        default_factory=list, metadata={"help": "Validation sets, each [NAME=]SOURCE, reported one by one."}
    )
    image_column: str | None = _flag("The column of images; several as `before,after`; `none` for text only.")
    problem_column: str | None = _flag("The column of questions.")
    solution_column: str | None = _flag("The column of gold answers, nested as `a.b`; `none` for rows with no gold.")
    image_root: str | None = _flag("The folder that relative image paths start from (default: the data file's).")
    skip_bad_rows: bool = _flag("Decode every image first, then drop and list the rows that cannot be used.", False)

    def __post_init__(self) -> None:
        self.dataset_name = _as_list(self.dataset_name)
        self.eval_dataset_name = _as_list(self.eval_dataset_name)
        self.image_root = os.fspath(self.image_root) if self.image_root else None


def _as_list(sources: Any) -> list[str]:
    """A recipe or a script may give one source without a list around it."""
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else list(map(os.fspath, sources or []))
