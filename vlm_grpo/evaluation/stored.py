"""An `eval` folder, read back one row at a time. This needs no torch."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import isfinite
from pathlib import Path
from typing import Any, Literal, TypeVar

from vlm_grpo.errors import DataError
from vlm_grpo.evaluation.intervals import Estimate
from vlm_grpo.evaluation.outcomes import ANSWER_CHARACTERS, Mark, Outcome, prose_accuracy
from vlm_grpo.rewards.attempts import Attempt
from vlm_grpo.rewards.graders.table import GRADERS

VERSION = 3
SUMMARY, COMPLETIONS = "summary.json", "completions.jsonl"
KEYS_ADDED = (  # by each version. In a line of an earlier one, such a key is a row's column.
    "version set row sample images_shuffled origin fingerprint completion answer truncated accuracy right rewards",
    "control turns ending",
    "prose_accuracy failed",
)
NO_VALUE = "(none)"

ControlName = Literal["images_shuffled", "frames_shuffled", "tool_images_blanked"]
Member = TypeVar("Member")


@dataclass
class StoredRow:
    origin: str
    problem: str
    solution: str | None
    fingerprint: str | None  # of the question and the images; the first release wrote none
    categories: list[str]
    has_options: bool
    marks: list[Mark] = field(default_factory=list)  # [G]
    texts: list[str] = field(default_factory=list)  # [G], only their ends

    @cached_property
    def outcome(self) -> Outcome | None:
        return Outcome.of(self.marks, self.texts)


def column_key(name: str, version: int = VERSION) -> str:
    """Where a line keeps a column of its row."""
    return f"column:{name}" if name in " ".join(KEYS_ADDED[:version]).split() else name


def categories(columns: Mapping[str, Any], by: str) -> list[str]:
    """A row's values of the column `by`, which may be nested as `a.b`. A list puts it in several categories."""
    first, *rest = [by] if by in columns else by.split(".")
    value = columns.get(first)
    for name in rest:
        value = value.get(name) if isinstance(value, Mapping) else None
    values = value if isinstance(value, list) else [value]
    return sorted({str(each).strip() for each in values if each is not None and each == each} - {""})


def by_category(labelled: Sequence[tuple[list[str], Member]]) -> dict[str, list[Member]]:
    """The members of each category, the largest category first. Empty if none has a category."""
    members = defaultdict(list)
    for labels, member in labelled:
        for label in labels or [NO_VALUE]:
            members[label].append(member)
    ordered = sorted(members.items(), key=lambda item: (-len(item[1]), item[0]))
    return dict(ordered) if any(labels for labels, _ in labelled) else {}


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if not (is_newer := summary["version"] > VERSION):
            summary["model"] = summary["flags"]["model_name_or_path"]
            summary["rows"] = {name: int(own["metrics"]["rows"]) for name, own in summary["sets"].items()}
            summary["controls"] = {name: _controls(own) for name, own in summary["sets"].items()}
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DataError(f"{folder} has no {SUMMARY}. Give the --output_dir of a finished `vlm-grpo eval`.") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{folder / SUMMARY} is not as `vlm-grpo eval` wrote it ({error!r}). Run it again.") from error
    if is_newer:
        raise DataError(f"{folder} has format version {summary['version']}, which is too new. Upgrade vlm-grpo.")
    return summary


def _controls(stored: Mapping[str, Any]) -> dict[str, str | Estimate | None]:
    scores = {key: stored[key] and Estimate(**stored[key]) for key in ("commonest", "shuffled", "picture_gain")}
    return scores | {"commonest_answer": stored["commonest_answer"]}


def read_rows(folder: Path, name: str, count: int, by: str | None = None) -> list[StoredRow]:
    """The `count` rows of one set in their order, without the controls."""
    rows: dict[int, StoredRow] = {}
    path, number = folder / COMPLETIONS, 0
    try:
        with open(path, "rb") as file:
            for number, text in enumerate(file, 1):  # noqa: B007  (the message names it)
                if text.strip() and (line := json.loads(text))["set"] == name and not _is_control(line):
                    _add(rows, line, by)
    except (OSError, ValueError, KeyError, TypeError) as error:
        place = f"line {number} of {path}" if number else path
        raise DataError(f"Cannot read {place} ({type(error).__name__}: {error}). Run `vlm-grpo eval` again.") from error
    if rows.keys() != set(range(count)) or len({len(row.marks) for row in rows.values()}) > 1:
        raise DataError(f"{path} does not hold every completion of the {count:,} rows of {name}. Run `eval` again.")
    return [rows[index] for index in range(count)]


def _is_control(line: dict[str, Any]) -> bool:
    return bool(line["images_shuffled" if line["version"] == 1 else "control"])


def _add(rows: dict[int, StoredRow], line: dict[str, Any], by: str | None) -> None:
    keys = (key for key in line if column_key(key, line["version"]) == key)
    columns, accuracy = {key.removeprefix("column:"): line[key] for key in keys}, line["accuracy"]
    if accuracy is not None and not isfinite(accuracy):
        raise ValueError(f"the accuracy is {accuracy}")
    text = line["completion"] if isinstance(line["completion"], str) else line["turns"][-1]["text"]
    if line["version"] < 3:
        line |= _missing_marks(line, Attempt(text, False, columns))
    known = str(line["origin"]), line["problem"], line["solution"], line.get("fingerprint")
    row = rows.setdefault(line["row"], StoredRow(*known, categories(columns, by) if by else [], "choices" in line))
    row.marks.append(Mark(*(line[key] for key in Mark._fields)))
    row.texts.append(text[-ANSWER_CHARACTERS:])


def _missing_marks(line: dict[str, Any], attempt: Attempt) -> dict[str, Any]:
    """Before version 3. The accuracy reward was not named, so it is the first grader that gave this accuracy."""
    accuracy = line["accuracy"]
    names = (name for name, value in line["rewards"].items() if value == accuracy and name in (*GRADERS, "judge"))
    reward = next(names, "accuracy")
    return {
        "right": line.get("right", (accuracy or 0) >= 1),
        "prose_accuracy": prose_accuracy(reward, attempt, accuracy),
        "failed": accuracy is None and reward == "judge",
    }
