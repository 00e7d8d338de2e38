"""Golds whose form allows two meanings, and the one that the rest of their data set shows.

The first meaning is the strict one, and holds unless there is evidence for the second.
"""

import math
import re
from collections import Counter
from collections.abc import Collection

from vlm_grpo.data.rows import Row

READ_AS = "_read_as"  # a column: the second meanings that hold in the row's source, with commas between them
MEANINGS = {
    "year": ("years", "numbers"),
    "code": ("codes", "padded numbers"),
    "time": ("times", "ratios"),
    "pair": ("pairs of readings", "fractions"),
    "list": ("lists", "boxes"),
}
ENOUGH = 20  # golds of a clear form, with which a validation set from another source speaks for itself

_FORMS = {
    "year": re.compile(r"(?!\d\d00)(?:19\d|20[0-3])\d"),  # 2000 and 2048 are as often quantities
    "code": re.compile(r"0\d+"),
    "time": re.compile(r"\d\d?:[0-5]\d"),
    "pair": re.compile(r"\d{2,3} ?/ ?\d{2,3}(?: ?mm ?Hg)?"),
    "list": re.compile(r"(?=[(\[])(?:(?:[][(), ]+-?\d+(?:\.\d+)?){4})+[])]+"),
    "formula": re.compile(r"(?s).*(?:\\[a-zA-Z]{2}|[π√^=]|°(?! ?[CF])|sqrt).*|-?\d+ ?[/:] ?\d+|-?\d*[a-z] ?\+.*"),
    "number": re.compile(r"[-$€£]{0,2}[\d.,]+(?: ?%| ?[a-z]{1,4})?"),
    "option": re.compile(r"(?is)\(?[a-j](?:[).:].*)?|yes|no|true|false"),
}
_MATH = re.compile(r"\\[a-z]{3}|\$[^$\s\d][^$]*\$|\$\d+\$")
_ASKS_FOR_A_BOX = re.compile(r"(?i)\b(?:bbox|bounding|box coord|locate|locali[sz]e|detect|ground|where (?:is|are))\w*")


def form_of(gold: str) -> str:
    """A key of `MEANINGS` if it is ambiguous. 11/12 is a fraction, but 120/80 and 20/40 may be two readings."""
    gold = re.sub(r"^(?:\$|\\boxed\{)(.*)[$}]$", r"\1", gold) if len(gold) < 2000 else ""
    form = next((form for form, pattern in _FORMS.items() if pattern.fullmatch(gold)), "words")
    top, bottom = map(int, re.findall(r"\d+", gold)) if form == "pair" else (1, 1)
    return "formula" if top < bottom and math.gcd(top, bottom) == 1 else form


def evidence(row: Row) -> list[str]:
    """What one row counts toward."""
    if row.solution is None or row.extras.get("choices"):
        return []
    if (form := form_of(row.solution)) != "list":
        return ["row", form] + ["formula"] * bool(form != "formula" and _MATH.search(row.problem))
    x1, y1, x2, y2 = numbers = [float(it) for it in re.findall(r"-?[\d.]+", row.solution)[:4]]
    signs = {
        "asked": _ASKS_FOR_A_BOX.search(row.problem),
        "corners": x1 < x2 and y1 < y2 and row.solution[0] == "[",
        "unsorted": numbers != sorted(numbers),  # most boxes are, and few lists of years or sizes
    }
    may_be_box = row.images and not all(1900 <= number <= 2039 for number in numbers)
    return ["row", form] + [sign for sign in signs if signs[sign] and may_be_box]


def decide(counts: Counter[str], trained: Collection[str] = ()) -> str:
    """The value of `READ_AS`. A validation set with little evidence follows the training sources, if they agree."""
    if len(set(trained)) == 1 and sum(counts[it] for it in ("formula", "number", "words", "corners")) < ENOUGH:
        return min(trained)
    # Plain numbers say that 2019 is one too, but nothing about 120/80.
    support = {form: counts["formula"] + counts["number"] / 5 * (form == "year") for form in MEANINGS}
    holds = {form: 0 < support[form] >= counts[form] + counts["words"] for form in MEANINGS}
    lists = counts["list"]
    look_like_boxes = counts["corners"] >= 0.9 * lists and counts["unsorted"] > lists / 3
    holds["list"] = counts["asked"] > lists / 2 or (look_like_boxes and lists >= min(5, counts["row"]))
    return ",".join(MEANINGS[form][1] for form in MEANINGS if holds[form])


def meaning(gold: str, read_as: str | None) -> str | None:
    """What an ambiguous gold means in its source."""
    strict, loose = MEANINGS.get(form_of(gold), (None, None))
    return loose if loose in (read_as or "").split(",") else strict
