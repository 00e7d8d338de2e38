"""The options of a multiple-choice question: reading them from any layout, and showing them in a prompt."""

import re
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import Any

from vlm_grpo.data.layouts.columns import Roles, cell, filled
from vlm_grpo.data.layouts.golds import as_text, as_value
from vlm_grpo.errors import DataError

Options = dict[str, str]
"""Texts in letter order, by the label that the data gave them. A letter that is skipped has an empty text."""

KIND = r"(?i:option|choice|caption|sentence|statement|description)"  # as in `Caption A:`
LABEL = rf"(?:{KIND}\s)?(?:[(\[（]{{0}}[)\]）][.:]?|{{0}}\s?[).:：．、])\s*"
GAP = r"(?:[,;|]\s*|\s+)(?:or )?"  # before a label
MAX_LISTING = 10_000  # characters, at the end of a question
REMEDY = 'Write them as a list, such as ["red", "blue"], or pass --options_column none.'


def read_options(values: dict[str, Any], roles: Roles, gold: str | None) -> Options:
    for column, value in filled(values, roles.options).items():
        if options := parse_options(column, as_value(value)):
            return options
    if roles.option_series[:1] == ("a",) and not re.fullmatch(r"\(?[A-Za-z]\)?", gold or ""):
        return {}  # columns a, b and c may as well hold the numbers of a sum
    return _lettered([cell(values, column) for column in roles.option_series])


def parse_options(column: str, value: Any) -> Options:
    if isinstance(value, str):
        value = _split(value.strip())
    if isinstance(value, list) and value and all(isinstance(item, dict) and "text" in item for item in value):
        value = {key: [item.get(key) for item in value] for key in ("label", "text")}
    if isinstance(value, dict) and isinstance(texts := value.get("text"), list):  # ARC
        labels = value.get("label") or [None]
        value = dict(zip(labels, texts, strict=False)) if all(labels) else texts
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return _lettered(value)
    if isinstance(value, dict):
        by_label = {str(label).strip("(). ").upper(): text for label, text in value.items()}
        if by_label.keys() <= set(LETTERS):
            return _lettered([by_label.get(letter) for letter in LETTERS])
        if all(map(str.isdecimal, by_label)):
            labels = sorted(by_label, key=int)
            return dict(zip(labels, _lettered([by_label[label] for label in labels]).values(), strict=False))
    raise DataError(f"the options in `{column}` cannot be told apart: {value!r:.80}. {REMEDY}")


def _split(text: str) -> list[str] | str:
    """Options in one cell: labelled, or with a line break, | or ; between them. A comma could be part of one."""
    if (first := re.match(LABEL.format("A"), text)) and (texts := _labelled(text[first.end() :], LETTERS, GAP)):
        return texts
    if text.lower() in ("nan", "none", "null", "n/a", "-"):
        return []
    return text.split(mark) if (mark := next(filter(text.__contains__, "\n|;"), None)) else text


def _labelled(rest: str, labels: str, gap: str) -> list[str]:
    """What follows the first label, cut at each later one. Empty if there is no second."""
    texts = []
    for label in labels[1:]:
        if not (found := re.search(gap + LABEL.format(label), rest)):
            break
        texts.append(rest[: found.start()].strip())
        rest = rest[found.end() :]
    return [*texts, rest] if texts else []


@lru_cache(maxsize=4096)
def options_in(question: str) -> Options:
    """The labelled options that a question lists: on lines of their own or, failing that, in one line."""
    for gap, end in ((r"\n[-•* \t]*", r"\n"), (GAP, r"\n|(?<=[a-z\d)]{2})[.?] +[A-Z]|\?| (?:Answer|Please)\b")):
        for labels in (LETTERS, LETTERS.lower(), "123456789"):
            starts = list(re.finditer(rf"(?:^|(?<=[:：?？])|{gap}){LABEL.format(labels[0])}", question[-MAX_LISTING:]))
            for first in reversed(starts[-3:]):  # a worked example may come before the question
                if texts := _labelled(first.string[first.end() :], labels, gap):
                    return dict(zip(labels.upper(), [*texts[:-1], re.split(end, texts[-1])[0].strip()], strict=False))
    return {}


def _lettered(cells: list[Any]) -> Options:
    texts = [as_text(each) or "" for each in cells]
    while texts and texts[-1] in ("", "nan"):  # pandas writes an empty cell as nan
        texts.pop()
    if len(texts) > len(LETTERS):
        raise DataError(f"it has {len(texts)} options, and there are 26 letters. Pass --options_column none.")
    return dict(zip(LETTERS, texts, strict=False))


def unlabelled(choices: list[str]) -> list[str]:
    """`A. red` and `B. blue` without their letters, if every option has its own."""
    pairs = zip(LETTERS, choices, strict=False)
    labels = [re.fullmatch(LABEL.format(letter) + "(.+)|", text, re.DOTALL | re.I) for letter, text in pairs]
    return [label[1] or "" for label in labels if label] if all(labels) else choices


def option_lines(choices: list[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, unlabelled(choices), strict=False) if text)


def lists_options(question: str, choices: list[str]) -> bool:
    """Whether the question has each option after its letter, on a line of its own, or after the word `Options`."""

    def plain(text: str) -> str:
        return re.sub(r"[$*]|[^\S\n]", "", text).casefold()

    question = plain(question)
    lines = {re.sub(r"^(?:[-•]|\(?\d+[).:](?!\d))", "", line) for line in question.splitlines()} | {*question.split()}
    listing = "".join(re.split(r"(?:options?|choices?|选项)[:：]", question, maxsplit=1)[1:])
    marks = (*").:：．、", ").", "):")
    return all(
        text in lines or text in listing or any(letter + mark + text in question for mark in marks)
        for letter, text in zip(LETTERS.lower(), map(plain, unlabelled(choices)), strict=False)
    )
