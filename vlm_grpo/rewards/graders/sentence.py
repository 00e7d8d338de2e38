"""The values that a short sentence states."""

import re

from vlm_grpo.rewards.graders.math.notation import closing, depths
from vlm_grpo.rewards.graders.math.units import leading_unit

MAX_WORDS = 40

# Words that deny a value, bound it or change it: with one of them, the number in a sentence is not what it states.
DOUBT = re.compile(
    r"\b(?:not|no(?! ?[.,])|never|neither|nor|cannot|unless|except|wrong|incorrect|false|unknown|doubt|unlikely"
    r"|impossible|between \d+|from \d+ to|half|halves|thirds|quarters|fourths|fifths|squared|cubed|factorial|plus|minus"
    r"|dozens?|hundreds?|thousands?|millions?|billions?|trillions?|below 0|at most|at least"
    r"|\d+ (?:grand|mil|gross|score|lacs?)|non\W+\d+|(?:\w+thing|all) but|than [b-z]"
    r"|or (?:more|less|fewer|so|greater|higher|lower|above|below|some\w*|another|other))\b"
    r"|\b(?:than|least|most|over|under|above|below|up to|exceeds?|beyond|within|almost|nearly|twice|double|triple"
    r"|apart from|besides|excluding"
    r"|(?:root|reciprocal|multiples?|supplement|complement|opposite|inverse|negative|square|cube) of) [-\d\\≈]"
    r"|n't\b|不|没|无法|大于|小于|至少|至多|超过|以上|以下|一半|的平方|分之",
    re.I,
)
ALTERNATIVES = re.compile(r"\b(?:or|either|maybe|perhaps|possibly)\b|或", re.I)

_SHORT_WORDS = "is|of|or|to|be|so|it|in|at|as|an|on|we|if|by|no|my|up"
_WORD = re.compile(
    r"(?<![A-Za-z\\_^{])(?:(?:[A-Za-z]-)?[A-Za-z][a-z]{2,}(?:-[a-z]{3,})*|[Aa](?= [a-z]{3})|I(?= [a-z]|'[a-z])"
    r"|ANSWER|OR|AND"
    rf"|(?i:{_SHORT_WORDS})(?=[,:]? [^=]|:|'[a-z]))(?:'[a-z]+)?(?![A-Za-z}}])"
    r"|[\u3400-\u9fff]+|\b[23]-?[Dd]\b(?= [a-z]{3})"
)
# Words that say what is counted, and so neither deny the count nor offer another.
_PLAIN = r"(?: (?!(?:or|and|but|maybe|perhaps|possibly|so|is|if)\b)[\w%-]+)"
_DESCRIPTION = re.compile(
    r"(\d(?: [a-z]+){1,4}) (?:that|which|who) [a-z ]+$"  # 4 cubes that are not red
    rf"|((?i:there (?:is|are)) \d+ [a-z]+)(?: [a-z]+(?<! or|and|but)(?<!maybe))+ (?:than|below|above) \d+{_PLAIN}*$"
    rf"|((?i:the (?:total )?number) of){_PLAIN}+(?= is:? \d+$)"  # the number of bars below 40 is 3
)
_LABEL = re.compile(r"\b(angle|figure|question|triangle|step|line) \d\b(?= ?(?:is|=|:|measures|equals))", re.I)
_NUMBERED_NAME = re.compile(r"\\angle ?\d+|[A-Za-z]_?\{?\d\}?(?!\d)")
_VALUE = re.compile(r"\d|\\(?:pi|infty|emptyset|sqrt|frac)")
_CONCLUSION = re.compile(r"so|thus|hence|therefore|所以.*|因此.*", re.I)
# Just before a value, these make it a point of reference or part of a date. "After 5 days" does state a duration.
_REFERENCE = re.compile(
    r"\b(?:before|after(?! (?!\d{4})[\d.]+ ?(?![ap]\.?m\b)[a-z])|since|until|till|prior to|outside)(?: of| the| year)* "
    r"|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|[teo]*m?ber)? (?=\d{4}\b)",
    re.I,
)
_FILLER = re.compile(
    r"the|an?|there|it|i[sn]|are|was|were|be|of|by|so|thus|hence|therefore|about|exactly|equals"
    r"|total|final|answer|result|value|number|count|amount|i|we|see|get"
)
_LINKS = "and|for|from|with|when|because|since|which|each|long|wide|tall|high|units?"
_NO_UNIT = re.compile(rf"{_FILLER.pattern}|{_SHORT_WORDS}|{_LINKS}|[\u3400-\u9fff]+")
_COPULA = re.compile(r"(?:is|are|equals|be|was|measures|answer|.*(?:是|为|等于))", re.I)


def words_and_formulas(text: str) -> list[tuple[bool, str]]:
    """The text in order, as (is it a word, piece). A unit stays with its value."""
    pieces, start, at = [], 0, 0
    while word := _WORD.search(text, at):
        at = word.end()
        formula = text[start : word.start()]
        unit = leading_unit(text[word.start() :]) if re.search(r"(?:[\d)}°/]|\\pi) ?$", formula) else ""
        if unit and not (unit == "in" and re.match(" [a-z]", text[at:])):
            at = word.start() + len(unit)
        elif not _is_product(word) and not _ends_unit(formula, text[word.start() :]):
            pieces += [(False, formula), (True, word[0])]
            start = at
        elif not _is_product(word):
            at = word.start() + _ends_unit(formula, text[word.start() :])
    pieces.append((False, text[start:]))
    return [(is_word, piece) for is_word, piece in pieces if piece.strip()]


def stated_values(text: str, bare: bool) -> list[str] | None:
    """Every formula that the text offers as its answer; None if it offers none, or casts doubt on them."""
    pieces = words_and_formulas(_LABEL.sub(r"\1 ", _DESCRIPTION.sub(r"\1\2\3", text)))
    words = [piece for is_word, piece in pieces if is_word]
    if not words:
        return [text]
    if all(word.lower() in ("or", "and", "或", "和") for word in words):
        return [part for is_word, piece in pieces if not is_word for part in _clauses(_trim(piece))] or None
    if bare and (pieces[0][0] or len(words) > 2):
        return None
    if len(words) > MAX_WORDS or DOUBT.search(
        " ".join(p.strip() if is_word else _unitless(p) for is_word, p in pieces)
    ):
        return None
    pieces = [(is_word, piece if is_word else _trim(piece)) for is_word, piece in pieces]
    values = [at for at, (is_word, piece) in enumerate(pieces) if not is_word and _has_value(piece)]
    claims = [at for at in values if (at and _COPULA.fullmatch(pieces[at - 1][1])) or "=" in pieces[at][1]]
    if len(claims) == 1 and not ALTERNATIVES.search(text) and not {"and", "but"} & set(words):
        values = [at for at in values if at >= claims[0]]  # earlier numbers belong to the subject
    conclusions = [at for at, (_, piece) in enumerate(pieces) if _CONCLUSION.fullmatch(piece)]
    if conclusions and claims and claims[-1] > conclusions[-1] and not ALTERNATIVES.search(text):
        values = [at for at in values if at > conclusions[-1]]  # "3x = 36, so x = 12"
    if values and all(_is_reference(pieces, at) for at in values):
        return None
    if not values and not pieces[-1][0]:
        values = [len(pieces) - 1]  # "The answer is a+b"
    return [part for at in values for part in _clauses(pieces[at][1])] or None


def has_unknown_unit(text: str) -> bool:
    """Whether a word that could be a unit follows the last number directly."""
    found = re.search(r"[\d}] ?([^\W\d_]{2,})(?!.*\d)", text)
    return found is not None and not _NO_UNIT.fullmatch(found[1].lower())


def same_noun(answer: str, gold: str) -> bool:
    """If words follow the gold's number, as in `45 men`, the answer may leave them out but may not put others there."""
    if not re.match(r"[-\d].* [A-Za-z]{3}", gold) or not (wanted := _stems(gold)):
        return True
    given = _stems(answer)
    return given <= wanted or (wanted <= given and not re.search(r"\b(?:or|and)\b|/[a-z]{3}", answer))


def _stems(text: str) -> set[str]:
    words = [piece.lower() for is_word, piece in words_and_formulas(text) if is_word]
    return {re.sub(r"(?:e?s|ed?|ing)$", "", word) for word in words if not _FILLER.fullmatch(word)}


def _is_reference(pieces: list[tuple[bool, str]], at: int) -> bool:
    before, rest = (" ".join(piece for _, piece in part) for part in (pieces[:at], pieces[at:]))
    ends = [found.end() for found in _REFERENCE.finditer(f"{before} {rest}")]
    return len(before) + 1 in ends and "=" not in pieces[at][1]  # "since 3 × 3 = 9" is a reason


def _is_product(word: re.Match[str]) -> bool:
    """`xyz` and the `abc` of `2abc` are variables."""
    letters = word[0]
    if not (letters.isascii() and letters.islower() and 3 <= len(letters) <= 4) or "'" in letters:
        return False
    if re.search(r"\d $", word.string[: word.start()]):
        return False
    return not re.search("[aeiouy]", letters) or letters in "abcde xyz axy bxy"


def _ends_unit(formula: str, rest: str) -> int:
    """How much of `rest` finishes a unit that began with an abbreviation, as in `km per hour` and `sq feet`."""
    begun = re.search(r"(?<=[\d)}]) ?([a-z]{1,2}\.? )$", formula)
    return max(0, len(leading_unit(begun[1] + rest)) - len(begun[1])) if begun else 0


def _unitless(formula: str) -> str:
    return re.sub(r" (?:squared|cubed)", "", formula).strip()


def _has_value(formula: str) -> bool:
    return bool(
        _VALUE.search(_NUMBERED_NAME.sub("", formula) if "\\" not in formula.replace("\\angle", "") else formula)
    )


def _clauses(formula: str) -> list[str]:
    """In `… is 5. AB = 5` the formula spans two sentences."""
    parts = [_trim(part) for part in re.split(r"\. ", formula)]
    return [part for part in parts if _has_value(part)] or [formula]


def _trim(formula: str) -> str:
    """Shed the sentence's punctuation, and the brackets that belong to its words."""
    formula = formula.strip(" ,.;:?\"'")
    formula = re.sub(r"^[A-Z]{1,4}[,:] |, [A-Z]{1,4}$", "", formula)
    depth = depths(formula)[-1] if formula else 0
    if depth > 0 and formula.endswith("("):
        return _trim(formula[:-1])
    if depth > 0 and formula.startswith("(") and closing(formula, 0) < 0 or formula.startswith(")"):
        return _trim(formula[1:])
    if depth < 0 and formula.endswith(")"):
        return _trim(formula[:-1])
    return formula
