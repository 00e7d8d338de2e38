"""The `choice` grader: one option, by its letter or by its full text."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from vlm_grpo.rewards.answer import unstyle
from vlm_grpo.rewards.text import read_text

MAX_LENGTH = 600  # characters, where the answer is not an option's own text

_PREFIX = r"(?:(?i:option|choice|letter)[ :]*|选项?)?"
_ALONE = re.compile(rf"[\W_]*{_PREFIX}[\W_]*([A-Za-z])[\W_]*")
_LABELLED = re.compile(rf"{_PREFIX}(?:[(\[]([A-Za-z])[)\]][.:]?|([A-Za-z])(?:[):、]|\.(?![a-z]\.)| -+ )) ?(.+)")
_LEAD_IN = re.compile(
    r"^(?:[\w ,']{0,60}?\b(?:answer|option|choice|it|this|that)(?: is|'s| would be|:):?|答案[是为:]+) ?", re.I
)
_LETTER = re.compile(r"(?<![A-Za-z0-9°'])(?<![A-Za-z]\.)([A-Za-z])(?![A-Za-z0-9']|\.[a-z]\.|-[a-z]{2})")
_AFTER_LETTER_A = r" (?:is|was|and|or|because|since|as|seems|looks|appears|fits|matches|would|should|must|has|shows)\b"
_REASON = re.compile(r"\b(?:because|since)\b|因为")
_REJECTED = re.compile(r"[,(]? ?(?:and |but )?\b(?:not|rather than|instead of) (?:option )?\(?[A-Z]\b\)?")
_DENIAL = re.compile(
    r"\b(?:not|never|neither|nor|none|except|cannot|wrong|incorrect|false|other than)\b|n't|(?:thing|all) but|不|错",
    re.I,
)
_HEDGE = re.compile(r"(?:\b(?:or|maybe|perhaps|possibly|also)\b|或)\W*(?:option )?\(?[A-Za-z]\b(?! [a-z]{2})", re.I)


def read_choice(text: str, bare: bool = False, choices: Sequence[str] = ()) -> str | None:
    """The letter of the one option that the text picks."""
    text = " ".join(unicodedata.normalize("NFKC", unstyle(text)).replace("$", "").split())
    letters = LETTERS[: len(choices) or None]
    options = _options(choices)
    for attempt in (text,) if bare else (text, _LEAD_IN.sub("", text)):
        if (alone := _ALONE.fullmatch(attempt)) and alone[1].upper() in letters:
            return alone[1].upper()
        if named := [letter for letter, option in options.items() if option == _key(attempt)]:
            return named[0]
        if (label := _LABELLED.fullmatch(attempt)) and (letter := (label[1] or label[2]).upper()) in letters:
            return letter if _supports(letter, label[3], options, bare) else None
        if options.get(attempt[:1].upper()) == _key(attempt[1:]) and attempt[1:2] in (" ", ","):
            return attempt[0].upper()
    return None if bare or len(text) > MAX_LENGTH else _from_sentence(text, options)


def read_choice_gold(text: str, choices: Sequence[str] = ()) -> str | None:
    return read_choice(text, choices=choices)


def _key(text: str) -> str:
    key = read_text(re.sub(r"\$|\\[()]", "", text)) or ""
    return re.sub(r"(?<=\d) (?=\D)", "", key)


def _options(choices: Sequence[str]) -> dict[str, str]:
    labelled = [_LABELLED.fullmatch(choice) for choice in choices]
    if all(
        label and (label[1] or label[2]).upper() == letter for label, letter in zip(labelled, LETTERS, strict=False)
    ):
        choices = [label[3] for label in labelled if label]  # "A. red", "B. green"
    return {letter: key for letter, choice in zip(LETTERS, choices, strict=False) if (key := _key(choice))}


def _supports(letter: str, rest: str, options: dict[str, str], bare: bool) -> bool:
    """Does what follows a label such as `B.` leave that option as the only one picked?"""
    if options.get(letter) == _key(rest):
        return True
    more_labels = {found.upper() for found in re.findall(r"(?:^|[ (\[])([A-Z]|[a-z](?=\)))(?:[)\]:]|\.(?= ))", rest)}
    only_letters = re.fullmatch(r"(?:\W*\b(?:and |or )?[A-Za-z]\b)+\W*", rest) and _key(rest) != letter.lower()
    if more_labels - {letter} or only_letters or _HEDGE.search(rest) or re.match(r"is (?:not|wrong|incorrect)", rest):
        return False
    if bare and (options or len(rest.split()) > 6):
        return False
    return _mentioned(_REASON.split(rest)[0], options) <= {letter}


def _mentioned(text: str, options: dict[str, str]) -> set[str]:
    """The options whose full text occurs. A longer option hides those that it contains."""
    text, found = _key(text), set()
    for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
        if not re.fullmatch("[a-z]", option):
            text, count = re.subn(rf"(?<![a-z0-9.-]){re.escape(option)}(?![a-z0-9]|\.\d)", "|", text)
            found |= {letter} if count else set()
    return found


def _from_sentence(text: str, options: dict[str, str]) -> str | None:
    if _HEDGE.search(text):
        return None
    claim = _REJECTED.sub("", _REASON.split(text)[0] or text)
    if label := re.search(r"\(([A-Z])\) (.+)|\b([A-Z])[.):] (.+)", claim):
        own_text = label[2] or label[4]
        if options.get(label[1] or label[3]) == _key(own_text):
            claim = claim.removesuffix(own_text)  # an option's own words may hold letters and denials
    letters = LETTERS[: max(map(LETTERS.index, options)) + 1] if options else LETTERS[:10]
    picked = {found[1].upper() for found in _LETTER.finditer(claim) if _names_option(found)} & set(letters)
    if len(picked) != 1 or _DENIAL.search(claim):
        return None
    return picked.pop() if _mentioned(claim, options) <= picked else None


def _names_option(found: re.Match[str]) -> bool:
    letter, before, after = found[1], found.string[: found.start()], found.string[found.end() :]
    if re.search(r"(?i:option|choice|letter) $", before):
        return True
    starts_phrase = bool(re.match(r" [\w\"]", after)) and not re.match(_AFTER_LETTER_A, after)
    if letter == "I":
        return not re.match(" [a-z]", after)
    if letter == "a" or (letter == "A" and re.search(r"(?:^|[.:!?] |[\"(])$", before)):
        return not starts_phrase
    return not re.search(r"(?i:vitamin|\d) $", before)
