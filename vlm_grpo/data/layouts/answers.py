"""A row's gold, its other accepted answers, its options and its worked answer."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vlm_grpo.data.layouts import names
from vlm_grpo.data.layouts.choice_golds import GoldFormat
from vlm_grpo.data.layouts.columns import ColumnFlags, Roles, ambiguous, columns_found, filled, find_roles
from vlm_grpo.data.layouts.golds import as_text, as_value, bare_gold, leads_to
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.layouts.options import Options, read_options
from vlm_grpo.data.rows import LayoutError
from vlm_grpo.errors import DataError

NAMES_AN_OPTION = re.compile(r"\(?(?:[A-Za-z]|\d)\)?")
CLAUSE = r"(?i)(?:^|[\n.,:?>] ?)"
ASKS_YES_OR_NO = re.compile(rf"{CLAUSE}(?:is|are|was|were|do|does|did|ha(?:s|ve)|can|will|\w+ould)\b[^.?]*\?|yes or no")
ASKS_FOR_A_NUMBER = re.compile(rf"{CLAUSE}(?:what|which|count|find|compute)\b|\bhow (?:many|much)\b|\b0 or 1\b")


@dataclass
class Answers:
    written: Any  # the gold's cell
    gold: str | None
    worked: str | None  # where the row holds more than the gold
    accepted: list[str]  # with repeats; empty where there is just the gold
    options: Options

    def in_letters(self, gold_format: GoldFormat) -> "Answers":
        if self.options and self.accepted:
            self.accepted = [gold_format.read(text, self.options) or text for text in self.accepted]
        if self.options and self.gold is not None:
            self.gold = gold_format.read(self.written, self.options) or self.gold
        return self

    def accept_yes_or_no(self, question: str, is_binary: bool) -> None:
        """For 1 and 0. If a file has no other golds, its questions need not be worded as yes-or-no ones."""
        word = {"1": "yes", "0": "no", "true": "yes", "false": "no"}.get((self.gold or "").lower().removesuffix(".0"))
        if word and self.gold and not (self.options or self.accepted or ASKS_FOR_A_NUMBER.search(question)):
            self.accepted = [self.gold, word] if is_binary or ASKS_YES_OR_NO.search(question) else []

    @property
    def columns(self) -> dict[str, list[str]]:
        """As rewards get them."""
        columns = {"choices": list(self.options.values()), "answers": self.accepted}
        return {name: texts for name, texts in columns.items() if texts}


def read_gold(values: dict[str, Any], roles: Roles, reply: str | None) -> tuple[Any, str | None]:
    """The gold's cell, and the worked answer if the row holds more than the gold."""
    cells = filled(values, roles.solution)
    ranked = sorted(filter(as_text, cells.values()), key=lambda value: len(bare_gold(as_text(value)) or ""))
    texts = [as_text(value) or "" for value in ranked]
    gold = bare_gold(texts[0] if texts else reply)
    has_options = len(texts) > 1 and bool(roles.option_series or filled(values, roles.options))
    if any(bare_gold(rival) != gold and not leads_to(rival, gold or "", has_options) for rival in texts[1:]):
        raise ambiguous("gold answer", "--solution_column", cells, values)
    written = filled(values, roles.worked).values()
    worked = next(filter(None, [*map(as_text, written), reply, max(texts, key=len, default=None)]), None)
    return ranked[0] if ranked else reply, None if worked == gold else worked


def read_answers(values: dict[str, Any], roles: Roles, reply: str | None = None) -> Answers:
    written, worked = read_gold(values, roles, reply)
    gold = bare_gold(as_text(written))
    answers = Answers(written, gold, worked, [], read_options(values, roles, gold))
    for column, value in filled(values, roles.answers).items():
        gold_column = plain_name(next(iter(filled(values, roles.solution)), ""))
        is_choice = answers.options and gold is not None
        if is_choice or not (accepted := accepted_answers(_split(column, value, roles.answers_named))):
            continue
        if not roles.answers_named and _may_be_options(accepted, gold or "", gold_column):
            raise LayoutError(
                f"the column {column} could hold the options or the accepted answers. Pass --options_column {column} "
                f"or --answers_column {column}. {columns_found(values)}"
            )
        # Parquet files of earlier releases have the whole list as their gold.
        if not gold_column or gold_column in names.WEAK_GOLD_NAMES or gold == as_text(value):
            answers.written = answers.gold = Counter(accepted).most_common(1)[0][0]
            answers.worked = None if worked == as_text(value) else worked
        if answers.gold is not None and answers.gold not in accepted:
            accepted.insert(0, answers.gold)
        answers.accepted = accepted
        break
    return answers


def accepted_answers(value: Any, boxes_apart: bool = False) -> list[str]:
    """From a list of texts, VQAv2's records or SQuAD's lists. A box, or by default a list of boxes, is one answer."""
    items = as_value(value)
    if isinstance(items, dict):
        items = items.get("answer", items.get("text", items))
    if isinstance(items, list):
        items = [item.get("answer", item.get("text", item)) if isinstance(item, dict) else item for item in items]
    if not isinstance(items, list) or _is_box(items) or (not boxes_apart and {list, dict} & set(map(type, items))):
        items = [items]
    return [text for item in items if (text := bare_gold(as_text(item)))]


def _split(column: str, value: Any, is_named: bool) -> Any:
    """Answers that are joined in one cell. A bar in a formula, as in |x| or P(A|B), joins nothing."""
    if not isinstance(text := as_value(value), str):
        return value
    if not is_named and "|" not in text and re.search(r"[;\n]|,\D", text.strip()):
        raise LayoutError(
            f"{text!r:.60} in the column {column} could be one answer or several. Join several with |, or pass "
            f"--answers_column {column} to split at ; and line breaks too, and never at a comma."
        )
    pieces = re.split(r"\|+" if "|" in text else r"[;\n]", text.strip())
    return pieces if all(re.fullmatch(r"(?:[^(){}\\]|\([^()]*\))+", piece) for piece in pieces) else value


def _is_box(items: list[Any]) -> bool:
    is_numbers = len(items) == 4 and all(isinstance(item, int | float) for item in items)
    return is_numbers and items[0] < items[2] and items[1] < items[3]


def _may_be_options(texts: list[str], gold: str, gold_column: str) -> bool:
    """Quizzes call their options `answers` too, and accepting all of them would reward any guess."""
    if len(texts) < 2 or len(set(texts)) < len(texts) or not gold_column:
        return False
    return gold_column.startswith("correct") or (gold not in texts and bool(NAMES_AN_OPTION.fullmatch(gold)))


def choice_golds(rows: Iterable[dict[str, Any]], flags: ColumnFlags) -> Iterator[tuple[Any, Options]]:
    """The gold and the options of each row that has both, for `GoldFormat.surveyed`."""
    for values in rows:
        with suppress(DataError):  # it is reported when the row is read
            answers = read_answers(values, find_roles(tuple(values), flags))
            if answers.options and answers.gold is not None:
                yield answers.accepted or answers.written, answers.options
