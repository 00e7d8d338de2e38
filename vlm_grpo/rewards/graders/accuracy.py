"""Which grader the `accuracy` reward uses for a row, and which golds will not grade as meant."""

import re
from collections.abc import Callable
from typing import Any

from vlm_grpo.data.meanings import READ_AS, meaning
from vlm_grpo.errors import DataError
from vlm_grpo.records import Example
from vlm_grpo.rewards.attempts import question_text, read_choices, row_choices
from vlm_grpo.rewards.graders.answer import gold_text, unstyle, verbatim_gold
from vlm_grpo.rewards.graders.coordinates import unscaled_frame
from vlm_grpo.rewards.graders.detection import PLACE_KEYS, label_doubt, read_gold_boxes, read_gold_places
from vlm_grpo.rewards.graders.iou import read_gold_box
from vlm_grpo.rewards.graders.labels import gold_form
from vlm_grpo.rewards.graders.number_words import with_digits
from vlm_grpo.rewards.graders.spans import read_span
from vlm_grpo.rewards.graders.table import GRADERS, Task

_NAMES_A_PLACE = re.compile(rf"""["'](?:{"|".join(PLACE_KEYS)})["']\s*:|<\|?(?:box|point)""", re.I)
_SEVERAL = re.compile(r"""\[\s*(["']).*\1\s*,\s*["'].*["']\s*\]|[^|(){}\\]+(?:\|[^|(){}\\]+)+""", re.S)
_SPAN = re.compile(r"(?i)(?:[][(){}\d\s.,:\"'~–-]|from|to|between|and|start|end|_?time|s(?:ec(?:ond)?s?)?)+")
_NOT_WHEN = re.compile(r"(?i)\bhow (?:many|much|old|long)\b|\b(?:scores?|years?|ages?)\b")
_CURRENCY = "$€£¥₹"
_NUMERIC = ("math", "boxed_math", "numeric")
_FAULTS = [
    (
        _NUMERIC,
        rf"-?(?:[{_CURRENCY}] ?|[A-Z]{{3}} )?-?"
        r"(?:(?:\d+|\d{1,3}(?:[. ]\d{3})+),(?:\d{1,2}|\d{4,})|(?:0|\d{1,3}(?:\.\d{3})+),\d{3}) ?[^\d,]*",
        "its comma is not read as a decimal mark. Write a decimal with a point (12.5), or a list with a space (12, 5)",
    ),
    (
        ("relaxed",),
        rf"(?=.*(?:[,{_CURRENCY}]|\d \d))-?[{_CURRENCY}]? ?-?\d+(?:[.,]\d+| \d{{3}})* ?[%{_CURRENCY}]?",
        "`relaxed` compares it as text, so the same number in another form scores 0. Write only digits and a decimal "
        "point (1234.5)",
    ),
    (
        ("text",),
        r"[\w.]+ or (?!more|less|\w+er$)[\w.]+",
        "an answer must give both values. If either one is right, list them in an `answers` column",
    ),
    (
        ("text", "relaxed"),
        r"(?i:n/?a|nan|null|tbd|todo|#[\w/]+[!?]|#n/a)",
        "it looks like a missing value. Fill it in or drop the row",
    ),
]


def named_grader(columns: dict[str, Any]) -> str | None:
    """The row's `grader` column, or its `reward` column if that names a grader."""
    if (named := columns.get("grader")) and not (isinstance(named, str) and named in GRADERS):
        raise DataError(f"The `grader` column says {named!r}. Use one of: {', '.join(GRADERS)}.")
    named = named or columns.get("reward")
    return named if isinstance(named, str) and named in GRADERS else None


def pick_grader(columns: dict[str, Any]) -> str:
    """The grader that the row names, or else the one that suits its gold's form."""
    if named := named_grader(columns):
        return named
    gold = unstyle(gold_text(columns.get("solution"))).strip()
    if row_choices(columns, gold) or re.fullmatch(r"\(?[A-H]\)?|\([a-h]\)", gold) or _is_selection(gold):
        return "choice"
    meant = meaning(gold, columns.get(READ_AS))
    if grader := _box_grader(columns, meant):
        return grader
    if re.search(r"\bchange_[a-z]+\(", gold):
        return "trance"
    if gold.isascii() and not re.search(r"\d", gold) and with_digits(gold).isdigit():
        return "count"
    return "math" if meant in ("numbers", "padded numbers", "ratios", "fractions") else gold_form(gold)


def gold_fault(gold: str, grader: str) -> str | None:
    """Why a gold that can be read will probably not grade as its author meant, and what to write instead."""
    gold = unstyle(gold).strip()
    for graders, pattern, fault in _FAULTS:
        if grader in graders and re.fullmatch(pattern, gold, re.S):
            return fault
    return None


def gold_doubt(task: Task, columns: dict[str, Any], was_guessed: bool, example: Callable[[], Example]) -> str | None:
    """How a gold that could mean two things is graded, and how to get the other. `was_guessed` is of its grader."""
    grader, gold = task.grader, task.gold
    if grader in ("detection", "iou_accuracy", "point"):
        return label_doubt(gold, question_text(columns))
    if "choices" in GRADERS[grader].takes:
        return None
    if read_choices(columns):
        return (
            f"is graded by `{grader}`, which does not read the row's options, so an option's letter and its text are "
            "different answers. Pass --reward_funcs with `accuracy` or `choice` to accept both"
        )
    if _SEVERAL.fullmatch(gold) and not (columns.get("answers") or grader.startswith(("trance", "iou", "temporal"))):
        return (
            "is a list, and an answer must give all of it. If any one entry is right, rename its column to `answers`, "
            "or name that column in a flag, as in --answers_column answer"
        )
    is_span = _SPAN.fullmatch(gold) and read_span(gold) and not _NOT_WHEN.search(question_text(columns))
    if was_guessed and is_span and example().videos:
        return (
            "looks like a span of time in the video, and a near miss would earn nothing. To grade the overlap, pass "
            "--reward_funcs temporal_iou, or in mixed data name it in a `grader` column"
        )
    return None


def _box_grader(columns: dict[str, Any], meant: str | None) -> str | None:
    """Bare numbers are boxes only if their source, their question or a flag says so."""
    gold, frame = verbatim_gold(columns.get("solution")), unscaled_frame(columns)
    has_flag = frame.gold_xywh or columns.get("gold_box_convention") not in (None, "original")
    is_said = has_flag or re.search("(?i)bounding box|bbox", question_text(columns))
    if meant == "boxes" or (meant == "lists" and is_said):
        return "iou" if len(re.findall(r"[\d.]+", gold)) == 4 else "detection"
    if meant or not (gold.startswith(("[", "{", "`", "<")) and _NAMES_A_PLACE.search(gold)):
        return None
    if read_gold_box(gold, frame):
        return "iou"
    return "detection" if read_gold_boxes(gold, frame) else "point" if read_gold_places(gold, frame) else None


def _is_selection(gold: str) -> bool:
    """`A, D` picks two options. `D, A` is more likely an order, and `AD` a segment."""
    letters = re.split(r", ?(?:and )?| and ", gold)
    return set(letters) <= set("ABCDEFGH") and letters == sorted(set(letters))
