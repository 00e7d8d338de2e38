"""The `math` and `numeric` graders: which differences between two written values matter."""

import math
import re
from dataclasses import replace
from fractions import Fraction
from importlib import import_module
from types import ModuleType

from vlm_grpo.rewards.graders.answer import unstyle
from vlm_grpo.rewards.graders.math.units import DEGREE, PERCENT, Unit
from vlm_grpo.rewards.graders.math.values import Value, read_value
from vlm_grpo.rewards.graders.sentence import has_unknown_unit, same_noun
from vlm_grpo.rewards.graders.text import read_text

_DECIMAL = re.compile(r"[-+]?[0-9]+(?:\.([0-9]+))?")
_FRACTION = re.compile(r"(-?)(?:\\frac\{([0-9]+)\}\{([0-9]+)\}|([0-9]+) ?/ ?([0-9]+))")
_NO_GOLD = {"n/a", "na", "nan", "none", "null", "unknown", "tbd", "todo", "missing"}


def _algebra() -> ModuleType:
    """SymPy takes a second to import, and the trainer's process never needs it."""
    return import_module("vlm_grpo.rewards.graders.math.algebra")


def read_math(text: str, bare: bool = False) -> Value | None:
    """A value, or a one-word answer such as `east`."""
    if re.fullmatch(r"[A-Z]?[a-z]{3,}|[Nn]o|Yes|Odd", word := unstyle(text).strip()) and word != "sqrt":
        return read_value(word) or Value(read_text(word) or "", shape="word")
    return read_value(text, bare)


def read_math_gold(text: str) -> Value | None:
    if text.lower() in _NO_GOLD:
        return None
    gold = read_math(text)
    return gold if gold and _is_readable(gold) else None


def compare_math(answer: Value, gold: Value) -> float:
    return float(_equal(answer, gold) and (bool(gold.shape) or _same_words(answer, gold)))


def _same_words(answer: Value, gold: Value) -> bool:
    """A unit that we do not know is still not the one that the other side has. A percentage may be of anything."""
    known, other = (answer, gold) if answer.unit else (gold, answer)
    if known.unit not in (None, PERCENT) and not other.unit and has_unknown_unit(other.source):
        return False
    return same_noun(answer.source, gold.source)


def read_number(text: str, bare: bool = False) -> float | None:
    value = read_value(text, bare)
    number = _number(value.latex) if value and not value.shape else None
    return float(number) if number is not None and abs(number) < 1e300 else None


def compare_numeric(answer: float, gold: float) -> float:
    """1 under 5% of relative error, 0 over 20%, and half a cosine between."""
    if gold == 0:
        return float(answer == 0)
    past = (abs(answer - gold) / abs(gold) - 0.05) / 0.15
    return (1 + math.cos(math.pi * min(max(past, 0), 1))) / 2


def plain_number(latex: str) -> Fraction | None:
    """Most answers are a decimal or a fraction, and need no parser."""
    if _DECIMAL.fullmatch(latex):
        return Fraction(latex)
    if (match := _FRACTION.fullmatch(latex)) and (bottom := int(match[3] or match[5])):
        return Fraction(int(match[1] + (match[2] or match[4])), bottom)
    return None


def _number(latex: str) -> Fraction | None:
    plain = plain_number(latex)
    return _algebra().number(latex) if plain is None else plain


def _is_readable(value: Value) -> bool:
    if value.shape:
        return all(_is_readable(item) for item in value.items)
    return plain_number(value.latex) is not None or _algebra().parse(value.latex) is not None


def _equal(answer: Value, gold: Value) -> bool:
    if answer == gold:
        return True
    if answer.shape in ("list", "or") and gold.shape not in ("list", "or", "set", "()", "[]"):
        # "1/2 or 0.5" is one answer; "3 or 4" is a hedge.
        return all(_equal(item, gold) for item in answer.items) or _same_region(answer, gold)
    if answer.shape or gold.shape:
        return _same_collection(answer, gold) or _same_region(answer, gold)
    if answer.name and gold.name and _same_equation(answer, gold):
        return True
    if not gold.is_assignment or _names_differ(answer.name, gold.name):
        return False
    if gold.exact and _same_quantity(answer, replace(gold, latex=gold.exact)):
        return True
    return _same_quantity(answer, gold) or _exact_form_matches(answer, gold)


def _names_differ(answer: str, gold: str) -> bool:
    """Neither `y = 5` nor `2x = 5` says that `x = 5`."""
    if answer == gold or not re.fullmatch("[a-z]", gold):
        return False
    return bool(re.fullmatch("[a-z]", answer) or re.search(rf"(?<![A-Za-z]){gold}(?![A-Za-z_]|\(|\d)", answer))


def _same_equation(answer: Value, gold: Value) -> bool:
    if not re.search("[a-z]", re.sub(r"\\[A-Za-z]+", "", gold.latex)) and gold.is_assignment:
        return False  # an unsolved `2x = 10` is not `x = 5`
    return bool(_algebra().same(f"{answer.name}={answer.latex}", f"{gold.name}={gold.latex}"))


def _exact_form_matches(answer: Value, gold: Value) -> bool:
    """`2√3 ≈ 3.5` states 2√3. The decimal has to be its rounding, or `≈` would be a way to guess twice."""
    decimal = _DECIMAL.fullmatch(answer.latex)
    if not answer.exact or not decimal or (exact := _number(answer.exact)) is None:
        return False
    is_rounding = abs(exact - Fraction(answer.latex)) < Fraction(1, 10 ** len(decimal[1] or ""))
    return is_rounding and _same_quantity(replace(answer, latex=answer.exact), gold)


def _same_quantity(answer: Value, gold: Value) -> bool:
    if answer.unit and gold.unit and answer.unit != gold.unit:
        return _same_after_conversion(answer.latex, answer.unit, gold.latex, gold.unit)
    if _same_formula(answer.latex, gold.latex):
        return True
    if answer.unit == gold.unit:
        return False
    for unit, factor, applies in ((PERCENT, "1/100", True), (DEGREE, r"\pi/180", "\\pi" in answer.latex + gold.latex)):
        if applies and answer.unit == unit and "\\pi" not in answer.latex:
            return _same_formula(answer.latex, _scaled(gold.latex, f"1/({factor})"))
        if applies and gold.unit == unit and "\\pi" not in gold.latex:
            return _same_formula(answer.latex, _scaled(gold.latex, factor))
    return False


def _same_after_conversion(answer: str, answer_unit: Unit, gold: str, gold_unit: Unit) -> bool:
    dimensions = (answer_unit.dimension, gold_unit.dimension)
    if dimensions in (("angle", "celsius"), ("angle", "fahrenheit"), ("celsius", "angle"), ("fahrenheit", "angle")):
        return _same_formula(answer, gold)  # "25 degrees" does not say which
    factor = {("angle", "radians"): r"180/\pi", ("radians", "angle"): r"\pi/180"}.get(dimensions)
    if dimensions[0] == dimensions[1]:
        factor = str(gold_unit.scale / answer_unit.scale)
    return factor is not None and _same_formula(answer, _scaled(gold, factor))


def _scaled(latex: str, factor: str) -> str:
    return rf"({latex})\cdot({factor})"


def _same_formula(answer: str, gold: str) -> bool:
    if _names(answer) != _names(gold):
        return False
    left, right = plain_number(answer), plain_number(gold)
    is_equal = left == right if left is not None and right is not None else bool(_algebra().same(answer, gold))
    return is_equal or _is_rounding(answer, gold) or _was_printed(gold, answer)


def _names(latex: str) -> set[str]:
    """Three capitals in a row are a word or a name, and not a product. An angle's may be read backwards."""
    runs = re.findall(r"(\\angle ?|\\triangle ?)?(?<![A-Z])([A-Z]{3,})", latex)
    return {min(run, run[::-1]) if mark else run for mark, run in runs if "tri" not in mark}


def _was_printed(gold: str, answer: str) -> bool:
    """A program wrote 0.6666666666666666 for 2/3. The answer may be exact, or rounded as for any endless decimal."""
    if not re.fullmatch(r"-?\d+\.0*[1-9]\d{5,}|-?[1-9]\d*\.\d{6,}", gold) or not (value := _number(answer)):
        return False
    places = len(gold.partition(".")[2])
    if _DECIMAL.fullmatch(answer) and places >= 10 and (given := len(answer.partition(".")[2])) >= 2:
        places = min(places, given)  # but 0.015625 may be exact
    return abs(value - Fraction(gold)) <= max(Fraction(1, 2 * 10**places), abs(value) / 10**14)


def _is_rounding(answer: str, gold: str) -> bool:
    """Is the answer a non-terminating gold, rounded to two places or more?"""
    decimal = _DECIMAL.fullmatch(answer)
    places = len(decimal[1] or "") if decimal else 0
    if places < 2 or not Fraction(answer) or (exact := _number(gold)) is None:
        return False
    is_rational = plain_number(gold) is not None or _algebra().is_rational(gold)
    if is_rational and pow(10, exact.denominator.bit_length(), exact.denominator) == 0:
        return False
    # The last digits of a printed float are noise.
    slack = abs(exact) / 10**15 if places >= 13 else 0
    return abs(Fraction(answer) - exact) <= max(Fraction(1, 2 * 10**places), slack)


def _same_collection(answer: Value, gold: Value) -> bool:
    shapes = (answer.shape, gold.shape)
    if answer.unit and gold.unit and answer.unit != gold.unit:
        return False
    if "ratio" in shapes:
        return _same_ratio(answer, gold)
    if shapes in (("set", ""), ("", "set")):
        left, right = answer.items or (answer,), gold.items or (gold,)
        return len(left) == len(right) and _equal(left[0], right[0])
    if "word" in shapes or len(answer.items) != len(gold.items):
        return False
    has_axes = len({item.name[:1] for item in gold.items}) > 1  # x = 1, y = 2
    if {*shapes} <= {"list", "or", "set"} and not (has_axes and not answer.items[0].name):
        return _same_in_any_order(answer.items, gold.items)
    in_order = shapes[0] == shapes[1] or shapes == ("list", "()") or (has_axes and answer.shape == "()")
    in_order = in_order or shapes == ("list", "[]") and not _may_be_interval(gold)
    in_order = in_order or shapes == ("()", "list") and answer.name.startswith("(")  # (x, y) = (1, 2)
    items = sorted(answer.items, key=lambda item: item.name) if shapes == ("list", "()") else answer.items
    return in_order and all(_equal(left, right) for left, right in zip(items, gold.items, strict=True))


def _may_be_interval(value: Value) -> bool:
    """Charts' golds put lists in square brackets. Two rising values could be an interval, unless they are years."""
    ends = [_number(item.latex) for item in value.items]
    if len(ends) != 2 or re.fullmatch(r"\[(?:(?:19|20)\d\d,? ?){2}\]", value.latex):
        return False
    return ends[0] is None or ends[1] is None or ends[0] < ends[1]


def _same_in_any_order(answers: tuple[Value, ...], golds: tuple[Value, ...]) -> bool:
    left = list(answers)
    for gold in golds:
        match = next((answer for answer in left if _equal(answer, gold)), None)
        if match is None:
            return False
        left.remove(match)
    return True


def _same_ratio(answer: Value, gold: Value) -> bool:
    if {answer.shape, gold.shape} - {"ratio", ""}:
        return False
    left, right = ([item.latex for item in value.items] or [value.latex, "1"] for value in (answer, gold))
    if len(left) != len(right):
        return False
    if all(_same_formula(*pair) for pair in zip(left, right, strict=True)):
        return True
    is_clock_time = bool(answer.unit or gold.unit) or any(re.fullmatch(r"0\d", term) for term in left + right)
    return not is_clock_time and all(
        _algebra().same(rf"\frac{{{ours}}}{{{left[-1]}}}", rf"\frac{{{theirs}}}{{{right[-1]}}}")
        for ours, theirs in zip(left[:-1], right[:-1], strict=True)
    )


def _same_region(answer: Value, gold: Value) -> bool:
    """An inequality against an interval, or a union of them against `x < 1 or x > 2`."""
    if not any(re.search(r"[<>]|\\[lg]e\b|\\cup", value.latex) for value in (answer, gold)):
        return False
    left, right = (
        [rf"\{{{item.latex}\}}" if item.name else item.latex for item in value.items]  # x < 0 or x = 1
        if value.shape == "or"
        else [value.latex]
        for value in (answer, gold)
    )
    return bool(_algebra().same_region(left, right))
