"""Golds that look like arithmetic but are labels, and the `label` grader for those among them that have a unit."""

import re
from dataclasses import dataclass
from functools import lru_cache

from vlm_grpo.data.meanings import form_of
from vlm_grpo.rewards.graders.math.units import Unit, is_unit
from vlm_grpo.rewards.graders.math.values import read_value

_NUMBER = r"[$€£]?\d+(?:,\d{3})*(?:\.\d+)?"
_RANGE = rf"{_NUMBER} ?(%|°|[kKmM]?) ?(?:[-–—~]|to) ?{_NUMBER}\1"
_CLOCK = r"\d\d?:[0-5]\d(?::[0-5]\d)?"
_SEASON = r"(?:19|20)\d\d ?/ ?(?:19|20)?\d\d"
_LABEL = re.compile(rf"(?:{_RANGE}|{_CLOCK}|{_SEASON})(?!\d)(?P<rest>.*)")
_NAME = re.compile(r"\d+(?![FLMRT]$)(?: (?=..$))?([A-Z]+)(?: [A-Z][a-z].*)?")  # 5G, 221B Baker Street; 2R is not 2r

_MATH_SIGN = re.compile(r"[\\π√∞=^<>≤≥*_{]|sqrt")
_FORMULA = re.compile(r"[\d²½①-⑳]|\w ?\+ ?\w|\b[a-z] ?[-/] ?[a-z]\b")
_CODE_OR_DATE = re.compile(
    r"^[A-Z]+-\d|[A-Za-z]{3}-\d|\d-[A-Za-z]{3}|[&#]"  # F-16, GPT-4, 7-Eleven, S&P 500
    r"|^\d+([-/.])\d+\1\d+|^\d\d/\d{4}$|^\d+ [A-Z][a-z]{2}|^\d+(?:st|nd|rd|th|'?s)\b"  # 1.2.2020, 3 May, 1990s
    r"|\d\+(?: [a-z]{3}.*)?$|\d.* (?:and|or) [a-z]{2,}$"  # 65+, 65 and over
)


@dataclass(frozen=True)
class Label:
    parts: tuple[float | str, ...]  # the numbers and the signs between them
    unit: Unit | None


@lru_cache(maxsize=8192)
def gold_form(gold: str) -> str:
    """`label` for a year, range or time, `math` for a value or formula, and `text` for a name, a date or words."""
    gold = re.sub(r"\\(?=[%$])", "", gold)
    if _MATH_SIGN.search(gold):
        return "math" if read_value(re.sub(r"^[A-Za-z ]+(\$?) ?=", r"\1", gold), bare=True) else "text"
    if form_of(gold) in ("year", "code", "pair"):
        return "label"
    if (name := _NAME.fullmatch(gold)) and not is_unit(name[1]):
        return "text"
    if label := _LABEL.fullmatch(gold.strip("()[]")):
        rest = label["rest"].strip()
        if not rest or is_unit(rest) and not re.fullmatch("[a-z]", label["rest"]):  # the m of 10-2m is a variable
            return "label" if read_label(gold) else "text"
        if re.match(r" (?!pi|sin|cos|tan|log|ln)[A-Za-z][A-Za-z.]|[-/]\d+$", label["rest"]):
            return "text"
    value = read_value(gold, bare=True) if _FORMULA.search(gold) and not _CODE_OR_DATE.search(gold) else None
    # Formulas put a factor before its variable, so `fc1` and `2019 Q3` are names.
    return "math" if value and not re.search(r"[A-Za-z] ?\d", re.sub(r"\\[a-z]+", "", value.latex)) else "text"


def read_label(text: str, bare: bool = False) -> Label | None:
    """A year, a range or a time as it is written, with nothing worked out."""
    text = re.sub(r"(?i:between )(\S+) and (?=\S?\d)", r"\1-", text)
    text = re.sub(r"(?<=[\d%°kKmM]) ?(?:[-–—~]|to) ?[$€£]?(?=\d)", "-", re.sub(r"^[$€£]", "", text))
    value = read_value(text, bare)
    if value and value.shape == "list" and len(set(value.items)) == 1:
        value = value.items[0]  # stated twice
    if not value or value.shape not in ("", "ratio") or value.exact:
        return None
    written = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", value.latex)  # 3:16 may be a ratio
    written = re.sub(r"(?<!\d)((19|20)\d\d)[-/](?:\2(?=\d\d))?(\d\d)$", r"\1-\3", re.sub(r"[ %°()\[\]]", "", written))
    pieces = re.split(r"(\d+(?:\.\d+)?)", written.lower().replace("/", ":"))
    parts = tuple(float(piece) if at % 2 and form_of(written) != "code" else piece for at, piece in enumerate(pieces))
    return Label(parts, value.unit) if len(parts) > 1 else None


def compare_labels(answer: Label, gold: Label) -> float:
    return float(answer.parts == gold.parts and (answer.unit == gold.unit or not answer.unit or not gold.unit))
