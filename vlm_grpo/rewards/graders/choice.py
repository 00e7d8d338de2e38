"""The `choice` grader: an option by its letter, its text or its value, or several by their letters."""

import re
import unicodedata
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS

from vlm_grpo.rewards.graders.answer import unstyle
from vlm_grpo.rewards.graders.options import ABSENT, Options
from vlm_grpo.rewards.graders.sentence import ALTERNATIVES
from vlm_grpo.rewards.graders.statements import UNSURE, final_statement, opening, verdict

MAX_LENGTH = 600  # characters, where the answer is not an option's own text

_PREFIX = r"(?:(?i:option|choice|letter)[ :]*|选项?)?"
_ALONE = re.compile(rf"[\W_]{{0,9}}{_PREFIX}[\W_]{{0,9}}([A-Za-z])(?![-+−–])[\W_]*")
_SIGNED = re.compile(r"\b[A-Za-z](?:\+|[-−–])+(?! ?[\w(])|\b[A-Z]\+")  # a grade or a blood group, such as B+
_LABELLED = re.compile(rf"{_PREFIX}(?:[(\[]([A-Za-z])[)\]][.:]?|([A-Za-z])(?:[):、]|\.(?![a-z]\.)| [-–—]+ )) ?(.+)")
_SEVERAL = re.compile(r"(?i:options? )?\(?[A-Z]\)?(?:(?:[,;、&] ?| & |,? and | )?\(?[A-Z]\)?)+|[a-z](?:, ?[a-z])+")
_LEAD_IN = re.compile(r"^(?:[\w ,']{0,60}?(?: is| are|'s| would be|(?i:answer|option|choice):):? |答案[是为:]+|[Ii]t )")
_LETTER = re.compile(r"(?<![A-Za-z0-9°'])(?<![A-Za-z]\.)([A-Za-z])(?![A-Za-z0-9']|\.[a-z]\.|-[a-z]{2})")
_AFTER_LETTER_A = r" (?:is|was|and|or|because|since|as|seems|looks|appears|fits|matches|would|should|must|has|shows)\b"
_REASON = re.compile(r"\b(?:because|since|as it)\b|, (?:as|whereas|while) |因为")
_REJECTED = re.compile(r"[,(]? ?(?:and |but )?\b(?:not|rather than|instead of) (?:option )?\(?[A-Z]\b\)?")
_DENIAL = re.compile(
    r"\b(?:not|never|neither|nor|none|except|cannot|wrong|incorrect|false|other than|unlikely|impossible|n/a"
    r"|wonder|doubt|rul\w+ out|eliminat\w+|exclud\w+|reject\w*)\b|n't|(?:thing|all) but|不|错|排除"
    rf"|{ABSENT}(?:\(?(?-i:[A-H])\b|(?:is|are) $)",
    re.I,
)
_HEDGE = re.compile(
    r"(?:\b(?i:or|maybe|perhaps|possibly|also)\b|或)\W*(?i:option )?\(?(?:[B-H]\b|[A-Za-z]\b(?! [a-z]))"
)
_CONTRAST = re.compile(r"\b(?:than|unlike|opposite|instead|differ\w* from|far from|but|whether)\b|\w,? if\b|\?$", re.I)
_ALSO = re.compile(r"\b(?:also|too|as well|equally|could|might|may|maybe|perhaps|possibl[ey]|options are)\b", re.I)
_ASIDE = re.compile(r", (?:which|who|specifically) .*| \([^()]*\)\W*$| in (?:the|this) (?:video|clip|image)\W*$")
_NAMED = re.compile(r"(?:\(|(?i:option|answer is|answer:) )([A-H])\b")
_CLAIM = re.compile(r"(?i:answer is|answer:|actually|wait|choose|pick|could be|might be)\W+(?i:option )?\(?([A-H])\b")


def read_choice(text: str, bare: bool = False, choices: Sequence[str] = ()) -> str | None:
    """The letters of the options that the text picks, in alphabetical order."""
    options = Options([_plain(choice) for choice in choices])
    text = options.with_letters(text)
    stated = None if bare else final_statement(text)
    if stated and not _picked(_plain(text), options, bare) and (letters := _read(_plain(stated), options, bare)):
        return letters
    return _read(_plain(text), options, bare) or (None if bare else _from_opening(text, options))


def _from_opening(text: str, options: Options) -> str | None:
    """An option and then the reason, which may discuss the others but not offer one."""
    first, *reasons = list(map(_plain, opening(text))) or [""]
    if not (letters := first and _read(first, options, False)):
        return None
    for sentence in reasons:
        named = options.mentioned_in(sentence) | _letters(sentence, options)
        if not _DENIAL.search(sentence):
            is_taken_back = set(named if _ALSO.search(sentence) else _read(sentence, options, False) or "") - {*letters}
        else:
            is_taken_back = named & {*letters} if len(sentence.split()) < 7 else set()
        is_other_conclusion = re.match(r"(?:Therefore|Thus|Hence|So)\b", sentence) and not named & {*letters}
        if is_taken_back or is_other_conclusion or set(_CLAIM.findall(sentence)) - {*letters}:
            return None
    return letters


def _read(text: str, options: Options, bare: bool) -> str | None:
    lead_in = None if bare else _LEAD_IN.match(text)
    is_neutral = lead_in and not (
        _DENIAL.search(lead_in[0]) or _letters(lead_in[0], options) or options.mentioned_in(lead_in[0])
    )
    for attempt in (text, text[lead_in.end() :]) if lead_in and is_neutral else (text,):
        if picked := _picked(attempt, options, bare):
            return picked[0] if len(picked) == 1 else None
    if bare or len(text) > MAX_LENGTH:
        return None
    if (word := verdict(text)) and (spelled := options.spelled_by(word)):
        return spelled[0] if set(_NAMED.findall(text)) <= {spelled[0]} else None
    return _from_sentence(text, options) or _from_wording(text, options)


def _plain(text: str) -> str:
    text = re.sub("[^²³¼-¾]+", lambda run: unicodedata.normalize("NFKC", run[0]), unstyle(text))
    return " ".join(re.sub(r"\\[ ,;]", " ", text).replace("$", "").split())


def _picked(text: str, options: Options, bare: bool) -> list[str]:
    """Read a letter, an option's text, or the one and then the other. More than one entry means a contradiction."""
    letters = options.texts or LETTERS
    if (alone := _ALONE.fullmatch(text)) and alone[1].upper() in letters:
        return [alone[1].upper()]
    if spelled := options.spelled_by(text):
        return spelled
    label = _LABELLED.fullmatch(text)
    if not (label and options.spelled_by(label[3])) and (several := _several(text, options)):  # "(A) C" may be one
        return [several]
    if label and (letter := (label[1] or label[2]).upper()) in letters:
        return [letter] if _supports(letter, label[3], options, bare) else [letter, "another"]
    if (label := re.fullmatch(r"([A-Z]),? \(?(.+?)\)?", text)) and (spelled := options.spelled_by(label[2])):
        return [label[1]] if label[1] in spelled else [label[1], *spelled]
    return []


def _several(text: str, options: Options) -> str | None:
    """The letters of `A, C`, `AC`, `["A", "C"]`, `Both A and C`, `A. red, C. blue` or `red, blue`."""
    if text.startswith("[") and text.endswith("]"):
        text = ", ".join(item.strip(" \"'") for item in text[1:-1].split(","))
    text = re.sub(r"^[Bb]oth | are (?:both |all )?(?:correct|right|true)$", "", text)
    parts = re.split(r",? and |[,;] ", text)
    lead, *labelled = re.split(r"(?:^|[,;]? (?:and )?)\(?([A-Z])[.):] ", text)
    if _SEVERAL.fullmatch(text.rstrip(".")):
        letters = re.findall(r"[A-Z]|\b[a-z]\b", re.sub("^(?i:options?)", "", text))
    elif 1 < len(parts) <= len(options.texts) and all(len(options.spelled_by(part)) == 1 for part in parts):
        letters = [options.spelled_by(part)[0] for part in parts]
    else:
        letters = labelled[::2]
        pairs = zip(letters, labelled[1::2], strict=True)
        if lead or len(letters) < 2 or any(options.spelled_by(words) != [letter] for letter, words in pairs):
            return None
    picked = {letter.upper() for letter in letters}
    return "".join(sorted(picked)) if len(picked) == len(letters) and picked <= set(options.texts or LETTERS) else None


def _supports(letter: str, rest: str, options: Options, bare: bool) -> bool:
    """Does what follows a label such as `B.` leave that option as the only one picked?"""
    if spelled := options.spelled_by(rest):
        return letter in spelled
    labels = re.findall(r"(?:^|[ \[]|(?<![fghuP])\()([A-Z]|[a-z](?=\)))(?:[)\]:]|\.(?= ))", rest) + _CLAIM.findall(rest)
    if re.fullmatch(r"(?:\W*\b(?:and |or )?[A-Za-z]\b)+\W*", rest):
        labels += re.findall(r"\b[A-Za-z]\b", rest)
    if set(map(str.upper, labels)) - {letter} or _HEDGE.search(rest) or re.match(r"is (?:not|wrong|incorrect)", rest):
        return False
    if rest.lower().startswith("not ") and letter in options.spelled_by(rest[4:]):
        return False
    if bare and (options.texts or len(rest.split()) > 6):
        return False
    return options.mentioned_in(_REASON.split(rest)[0]) <= {letter}


def _from_sentence(text: str, options: Options) -> str | None:
    claim = _REJECTED.sub("", _REASON.split(text)[0] or text)
    if (label := re.search(r"\b([A-Z])[.):,] (.+)", claim)) and (spelled := options.spelled_by(label[2])):
        if label[1] not in spelled:
            return None
        claim = claim.removesuffix(label[2])  # an option's own words may hold letters and denials
    picked = _letters(claim, options) | set(_CLAIM.findall(text))
    if len(picked) != 1 or not picked <= set(options.texts or LETTERS) or _DENIAL.search(claim) or _HEDGE.search(text):
        return None
    return picked.pop() if options.mentioned_in(claim) <= picked and not _SIGNED.search(claim) else None


def _from_wording(text: str, options: Options) -> str | None:
    """A sentence that names no letter, but ends with one option's text or states its value."""
    claim = _REASON.split(text)[0]
    if any(p.search(text) for p in (_NAMED, UNSURE, ALTERNATIVES)) or _DENIAL.search(claim) or _CONTRAST.search(claim):
        return None
    picked = options.valued_by(claim, bare=False)
    if not picked and len(mentioned := options.mentioned_in(claim)) == 1:
        picked = [letter for letter in mentioned if options.ends(letter, _ASIDE.sub("", claim))]
    return picked[0] if len(picked) == 1 else None


def _letters(text: str, options: Options) -> set[str]:
    named = {found[1].upper() for found in _LETTER.finditer(text) if _names_option(found)}
    return named & set(LETTERS[: max(10, len(options.texts))])


def _names_option(found: re.Match[str]) -> bool:
    letter, before, after = found[1], found.string[: found.start()], found.string[found.end() :]
    if re.search(r"(?i:option|choice|letter) $", before):
        return True
    starts_phrase = bool(re.match(r" [\w\"]", after)) and not re.match(_AFTER_LETTER_A, after)
    if letter == "I":
        return not re.match(" [a-z]", after)
    if letter == "A" and re.match(r" [B-H]\b", after):
        return True
    if letter == "a" or (letter == "A" and re.search(r"(?:^|[.:!?] |[\"(])$", before)):
        return not starts_phrase
    return not re.search(r"(?i:vitamin|\d) $|(?:∠|\\angle) ?$", before)
