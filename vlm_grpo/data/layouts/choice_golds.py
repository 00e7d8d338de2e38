"""The gold of a multiple-choice row. A number may be an option's text, or its place counted from 0 or from 1."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from string import ascii_uppercase as LETTERS
from typing import Any

from vlm_grpo.data.layouts.golds import as_text, as_value, bare_gold
from vlm_grpo.data.layouts.options import Options, unlabelled
from vlm_grpo.data.rows import LayoutError
from vlm_grpo.errors import DataError

GOLD_FORMATS = ("letter", "text", "index0", "index1")
MEANINGS = {"text": "an option's text", "index0": "counting from 0", "index1": "counting from 1"}
SURVEYED_ROWS = 2000
CLEAR_LEAD = 25  # rows
NEAR = 0.9


@dataclass(frozen=True, eq=False)
class GoldFormat:
    """What one file's golds mean: as `--gold_format` says, or else the readings that fit most of its rows."""

    given: str | None = None
    fitting: Counter[str] = field(default_factory=Counter)  # for each reading, the rows that it fits
    has_types: bool = True  # false for a table, where the text "2" and the number 2 look alike

    @classmethod
    def surveyed(cls, rows: Iterable[tuple[Any, Options]], has_types: bool = True) -> "GoldFormat":
        fitting: Counter[str] = Counter()
        for seen, (gold, options) in enumerate(islice(rows, SURVEYED_ROWS)):
            for item in _items(gold, options):
                fitting.update(_readings(bare_gold(as_text(item)) or "", options).keys())
            second, first = sorted(fitting[reading] for reading in MEANINGS)[1:]
            if first - second >= CLEAR_LEAD or (not first and seen > 4 * CLEAR_LEAD):  # or all golds are letters
                break
        return cls(None, fitting, has_types)

    def read(self, gold: Any, options: Options) -> str | None:
        """The gold as letters, such as `B` or `A, D`; None where it is right as it is written."""
        items = _items(gold, options)
        letters = [self._letter(item, options) for item in items]
        if len(items) == 1:
            return letters[0]
        texts = [letter or as_text(item) or "" for letter, item in zip(letters, items, strict=True)]
        letters = [text if text in options else _readings(text, options).get("text") for text in texts]
        return ", ".join(sorted(filter(None, letters))) if all(letters) else None

    def _letter(self, item: Any, options: Options) -> str | None:
        text = bare_gold(as_text(item)) or ""
        readings = _readings(text, options)
        if self.given == "text" and text in options:  # the option's text is itself a letter
            return readings.get("text")
        if self.given in ("letter", "text") or not re.fullmatch(r"\d+(\.0+)?", text):
            return None
        if self.given is None and text in options:  # the options are labelled with numbers
            return LETTERS[list(options).index(text)]
        likely = [self.given] if self.given else self._likely()
        if "text" in likely and isinstance(item, str) and self.has_types and ("text" in readings or len(likely) == 1):
            return None
        if likely == ["text"] and "text" not in readings:
            likely = self._likely_starts()
        found = {reading: readings[reading] for reading in likely if reading in readings}
        if len(set(found.values())) > 1:
            ways = ", or ".join(f"{letter} ({MEANINGS[reading]})" for reading, letter in found.items())
            raise LayoutError(f"the gold {text} could be option {ways}. Pass --gold_format {' or '.join(found)}.")
        if not found and "text" not in likely and (self.given or self.fitting[likely[0]]):
            raise DataError(
                f"the gold {text} is none of its {len(options)} options, {MEANINGS[likely[0]]}. Correct it, or pass "
                "another --gold_format."
            )
        return None if "text" in found else next(iter(found.values()), None)

    def _likely(self) -> list[str]:
        """Shuffled small numbers fit both as texts and as indices, and a few typing errors must not decide that."""
        starts = self._likely_starts()
        texts, indices = self.fitting["text"], self.fitting[starts[0]]
        return ["text"] * (texts >= NEAR * indices) + starts * (indices >= NEAR * texts)

    def _likely_starts(self) -> list[str]:
        most = max(self.fitting["index0"], self.fitting["index1"])
        return [reading for reading in ("index0", "index1") if self.fitting[reading] == most]


def _items(gold: Any, options: Options) -> list[Any]:
    """Several, where the question asks for all that apply. An option's text can look like a list too."""
    value = as_value(gold)
    return value if isinstance(value, list) and value and as_text(gold) not in options.values() else [gold]


def _readings(gold: str, options: Options) -> dict[str, str]:
    """For each reading that fits, the letter that it gives."""
    texts = dict(zip(LETTERS, unlabelled(list(options.values())), strict=False))
    alike = [letter for letter, text in texts.items() if text and text.casefold() == gold.casefold()]
    found = {"text": min(alike, key=lambda letter: texts[letter] != gold)} if alike else {}
    if re.fullmatch(r"\d{1,9}(\.0+)?", gold):
        number = int(float(gold))
        for letter, text in texts.items():
            if [*map(float, re.findall(r"-?\d+(?:\.\d+)?", text))] == [number] and re.match(r"[\W\\(]*\d", text):
                found.setdefault("text", letter)  # 3 for `3 cm`
            if text and (start := number - LETTERS.index(letter)) in (0, 1):
                found[f"index{start}"] = letter
    return found
