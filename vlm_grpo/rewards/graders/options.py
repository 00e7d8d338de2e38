"""The options of a multiple-choice question, and which of them a piece of text spells out."""

import re
from collections.abc import Sequence
from fractions import Fraction
from string import ascii_uppercase as LETTERS

from vlm_grpo.data.layouts.options import KIND, unlabelled
from vlm_grpo.rewards.graders.labels import compare_labels, gold_form, read_label
from vlm_grpo.rewards.graders.math.comparison import compare_math, plain_number
from vlm_grpo.rewards.graders.math.notation import normalise
from vlm_grpo.rewards.graders.math.units import Unit
from vlm_grpo.rewards.graders.math.values import Value, read_value
from vlm_grpo.rewards.graders.sentence import words_and_formulas
from vlm_grpo.rewards.graders.text import read_text

MAX_FORMULA = 30  # characters, with variables; proving a longer one unequal to each option can take seconds

ABSENT = r"(?:^|\bthere (?:is|are|was|were) )no(?:body|thing)? (?:(?!(?:so|and|but|thus|hence|therefore) )[\w'-]+ )*"
_BEFORE_PHRASE = (
    r"(?:is|are|was|were|be|as|an?|the|of|from|to|in|on|at|by|will|would|likely|shows|represents?"
    r"|therefore,|thus,|so,?|(?:is|are) \w+ing(?: its| his| her| their)?|\w+s(?= (?:to|from|at|in|on) ))"
)
_RELATION = (
    r"(?:(?:next|close|adjacent|similar|prior) to|(?:left|right|front|top|outside) of|near|beside|behind|above|below"
    r"|under|before|after)(?: the| an?)?"
)


class Options:
    def __init__(self, choices: Sequence[str]) -> None:
        self.are_numbered = bool(choices) and all(text.startswith(f"{at}. ") for at, text in enumerate(choices, 1))
        texts = [text[3:] for text in choices] if self.are_numbered else unlabelled(list(choices))
        self.texts = dict(zip(LETTERS, texts, strict=False))

    def with_letters(self, text: str) -> str:
        """`Caption B` is option B. So are `Option 2` and `2.`, if the question numbers its options."""
        label = rf"\b{KIND} ([A-Z])\b" + rf"|\b{KIND} ([1-9])\b|^\(?([1-9])(?=$|[).:](?!\d))" * self.are_numbered
        if not re.search(label, text) or self.spelled_by(text):
            return text
        return re.sub(label, lambda found: f"Option {found[1] or LETTERS[int(found[2] or found[3]) - 1]}", text)

    def spelled_by(self, text: str) -> list[str]:
        """The options whose whole text this is. The strictest likeness that finds any wins: `Aa` is not `AA`."""
        for likeness in (lambda written: written.rstrip(" ."), _unspaced, _key, _quantity):
            if (own := likeness(text)) and (found := [k for k, v in self.texts.items() if likeness(v) == own]):
                return found
        return self.valued_by(text, bare=True)

    def valued_by(self, text: str, bare: bool) -> list[str]:
        """The options whose value the text states, in any notation."""
        if not (value := _value(text, bare)) or not re.search(r"[\d\\=+]", value.name + value.latex):
            return []
        if len(value.latex) > MAX_FORMULA and re.search(r"(?<![\\a-z])[a-z]", value.latex):
            return []
        return [letter for letter, option in self.texts.items() if _has_value(option.rstrip(" ."), text, value)]

    def mentioned_in(self, text: str) -> set[str]:
        """The options whose text occurs. A longer option hides those that it contains."""
        text, found = _key(text), set()
        for letter, option in sorted(self.texts.items(), key=lambda item: -len(item[1])):
            if not re.fullmatch("[a-z]?", key := _key(option)):
                text, count = re.subn(rf"(?<![a-z0-9.-]){re.escape(key)}(?![a-z0-9]|\.\d)", "|", text)
                found |= {letter} if count else set()
        return found

    def ends(self, letter: str, claim: str) -> bool:
        """Does the claim end with this option, whole? "It is light blue" does not end with the option `blue`."""
        if (key := _key(self.texts[letter])) in ("yes", "no") or not re.search("[a-z]{3}", key):
            return False
        option = r"\W+(?:(?:the|an?) )?".join(map(re.escape, re.findall(r"\w+", key)))
        if re.search(rf"(?:{ABSENT}|\b{_RELATION} )\W?{option}\W?(?: \w+)?\W*$", claim, re.I):
            return False  # "next to the blue one" and "there is no sign of blue" pick something else
        return bool(re.search(rf"\b(?:{_BEFORE_PHRASE}:? \W?{option}|the \W?{option}\W? \w+)\W*$", claim, re.I))


def _unspaced(text: str) -> str:
    return re.sub(r"(?<!\w) | (?!\w)", "", normalise(text.rstrip(" .")))


def _key(text: str) -> str:
    return read_text(re.sub(r"\$|\\[()]", "", text)) or ""


def _value(text: str, bare: bool) -> Value | None:
    """None for `C: 35°` and `35°, so C`, where `math` would pass over a letter that may be another option's."""
    has_letter = re.search(r"(?:^|\bis )(?:[A-J][.:,)] |\([A-J]\))|(?:[a-z]{2} |, )\(?[A-J]\W*$", text)
    return None if has_letter else read_value(text.rstrip(" ."), bare)


def _quantity(text: str) -> tuple[Fraction, Unit | None] | None:
    value = _value(text, bare=True) if re.search(r"\d", text) and not _words(text) else None
    number = plain_number(value.latex) if value and not value.name else None
    return (number, value.unit) if value and number is not None else None


def _has_value(option: str, text: str, stated: Value) -> bool:
    if (form := gold_form(option)) == "label":
        ours, theirs = read_label(text), read_label(option)
        return bool(ours and theirs and compare_labels(ours, theirs))
    value = read_value(option, bare=True) if form == "math" else None
    # Words around a number are not read, and may be what tells two options apart: "5 left", "5 right".
    words_agree = not (words := _words(option)) or _words(text) <= words or words <= _words(text)
    return bool(value and words_agree and _same_value(stated, value))


def _words(text: str) -> set[str]:
    return {piece.lower() for is_word, piece in words_and_formulas(normalise(text)) if is_word} - {"and"}


def _same_value(stated: Value, option: Value) -> bool:
    """Stricter than `math`, because options often differ only in their order or in what they name."""
    ours, theirs = ([_unspaced(value.name), _unspaced(value.latex)] for value in (stated, option))
    if stated.name and option.name and ours[0] != theirs[0]:
        return ours == theirs[::-1]  # Z = X + Y
    if stated.shape == option.shape == "list" and len(stated.items) == len(option.items):
        return all(map(_same_value, stated.items, option.items))
    return (stated.shape == "or") == (option.shape == "or") and bool(compare_math(stated, option))
