"""The many ways to write mathematics, brought to one dialect of LaTeX. Nothing here changes a value."""

import re
import unicodedata
from functools import lru_cache
from itertools import accumulate, pairwise

from vlm_grpo.rewards.graders.answer import unstyle
from vlm_grpo.rewards.graders.math.units import is_unit
from vlm_grpo.rewards.graders.number_words import with_digits

OPENERS, CLOSERS = "([{", ")]}"

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑﹣", "-")
    | dict.fromkeys("×·⋅∙•∗", r"\cdot ")
    | dict.fromkeys("º˚∘", "°")
    | dict.fromkeys("\u200b\u2060\ufeff", "")
    | {"÷": r"\div ", "⁄": "/", "∕": "/", "∶": ":", "、": ",", "。": ". ", "′": "'", "’": "'", "″": "''"}
    | {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "∪": r"\cup ", "∈": r"\in ", "∅": r"\emptyset "}
    | {"≤": r"\le ", "⩽": r"\le ", "≥": r"\ge ", "⩾": r"\ge ", "≠": r"\ne ", "∠": r"\angle ", "△": r"\triangle "}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∜": r"\sqrt[4] ", "∴": " ", "⟨": "(", "⟩": ")"}
    | {"α": r"\alpha ", "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "φ": r"\phi ", "ω": r"\omega "}
)
_ORDINALS = ("third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_PARTS = {"half": 2, "halves": 2, "quarter": 4} | {word: parts for parts, word in enumerate(_ORDINALS, 3)}
_POWERS = {"thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12, "万": 4, "亿": 8}

_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?=d?frac|sqrt|pi\b|circ)", r"\\"),  # escaped once too often
        (r"(?:\\\$|^\$(?=[^$]*$)|(?<= )(?<!\$ )\$(?=[\d,.]+(?: [^$]*)?$)) ?(\d[\d,.]*\d|\d)", r"\1 dollars"),
        (r"([€£¥]|\b(?:USD|EUR|GBP)) ?(\d[\d,.]*\d|\d)", r"\2\1"),
        (r"\\\$|\$|(?<!\\)\\[()\[\]]|\\(?:left|right)\b\.?|\\[bB]igg?[lr]?\b|\\displaystyle|\\therefore", ""),
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
        (r"\\!|\{\}(?=\^)|(?<=\d)\^\{ ?(?:st|nd|rd|th) ?\}", ""),
        (r"^~|\\approx\b|\\approx(?=\d)|\\simeq|≃", "≈"),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:times|ast)(?![A-Za-z])", r"\\cdot "),
        (r"\\([lg])eq(?:slant)?(?![A-Za-z])", r"\\\1e "),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\neq(?![A-Za-z])|!=(?= )", r"\\ne "),
        (r"\\lt\b", "<"),
        (r"\\gt\b", ">"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset "),
        (r"\\%", "%"),
        (r"^\\\{ ?[a-z] ?(?:\||\\mid|:) ?([^{}]*(?:\{[^{}]*\}[^{}]*)*)\\\}$", r"\1"),  # a set by its condition
        (r"^([a-z]\(([a-z])\) ?=.*?),? +for (?:all|every) +\2(?: ?\\in ?\\mathbb\S*)? *$", r"\1"),
        (r" ?(?:\^ ?(?:\{ ?(?:\\circ|°|o) ?\}|\\circ|°)|\\(?:text)?degree|\\circ\b)", "°"),
        (r"\\overline\{([A-Z]+)\}|\\(?:widehat|overarc)\{([A-Z]+)\}", r"\1\2"),
        (r"\b(?:math|np)\.(?=sqrt|pi)|\\operatorname", ""),
        (r"(?i:(?:the )?square root of )|根号", r"\\sqrt "),
        (r"(?<![A-Za-z\\])(?:[Ss]qrt|SQRT)(?![A-Za-z])", r"\\sqrt "),
        (r"(?<![A-Za-z\\])cbrt", r"\\sqrt[3] "),
        (r"(?<![A-Za-z\\])(?i:pi)(?![A-Za-z])", r"\\pi "),
        (r"(?<![A-Za-z\\])(?i:inf(?:inity|ty)?|oo)(?![A-Za-z])", r"\\infty "),
        (r"(?<![A-Za-z\\])((?:arc)?(?:sin|cos|tan)|log|ln|exp)(?![a-z]{2}|[b-wz])", r"\\\1 "),
        (r"\\pi(?=[a-z])(?!tch)", r"\\pi "),
        (r"(?i:\b(?:negative|minus) )(?=[\d\\])|负(?=[\d\\])", "-"),
        (r"\+/-", r"\\pm "),
        (r"\+ ?\\infty", r"\\infty"),
        (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
        (r"\*\*", "^"),
        (r"\*|(?<=\d) x (?=\d)|(?<=\d)x(?=10\^)", r"\\cdot "),
        (r"(?<=\d)[eE]\+?(-?\d+)(?![\d.])", r"\\cdot 10^{\1}"),
        (r"(?<![\w.)}])\.(?=\d)", "0."),
        (r"\s+", " "),
        (r"(\.\d*?)(\d{1,6}?)\2{2,}(?:\.\.\.|\\l?dots)", r"\1\\overline{\2}"),
        (r"(\.\d+)(?:\.\.\.|\\l?dots)", r"\1"),
        (r"(?<![\d.])(\d+) (?:out of|in(?= \d+$)) (\d+)", r"\1/\2"),
        (r"(?<![\d.])(\d+) and a half\b", r"\1.5"),
        (r'^ ?["“](.*)["”] ?$', r"\1"),
        (r"(?i:(ratio\b.* \d+)) to (?=\d)", r"\1:"),
        (r"(\d+) ?° ?(\d+) ?'(?!')", r"(\1+\\frac{\2}{60})°"),
        (r"(?<![\d.^/])(\d+) (?:and )?(\d+) ?/ ?(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
        (r"\\frac ?(\d|\\pi|[a-z]) ?", r"\\frac{\1}"),
        (r"(\\frac ?\{[^{}]*\}) ?(\d|\\pi|[a-z])", r"\1{\2}"),
        (r"\\frac ?\{ ?([^{}]*?) ?\} ?\{ ?", r"\\frac{\1}{"),
        (r"(?<=\d) \}", "}"),
        (r"\^ ?(-?\d+(?:\.\d+)?|-[a-z])", r"^{\1}"),
        (r"(\\sqrt ?(?:\[\d+\])?) ?(\d+(?:\.\d+)?|\\pi|[A-Za-z]|\\frac\{[^{}]*\}\{[^{}]*\})", r"\1{\2}"),
        (r"(\\sqrt|\\log) (?=[{\[_])", r"\1"),
        (r"\\log_(\d+)", r"\\log_{\1}"),
        (r"\{([^{}]+?) ?\\over(?![a-z]) ?([^{}]+)\}", r"\\frac{\1}{\2}"),
        (r"\\log (\d+)(?=\()", r"\\log_{\1}"),
        (r" ?\((?:≈|about |approx(?:imately|\.)? ) ?([^()]*)\)", r"≈\1"),
        (r",? (?:(?:or|which is) )?(?:about|approx(?:imately|\.)?|roughly) (?=-?\d)|约(?:等于|为)?(?=-?\d)", " ≈ "),
    ]
]
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!,?\d)")


@lru_cache(maxsize=8192)
def normalise(text: str) -> str:
    text = _unicode(unstyle(text, pad=" ")).strip()
    line_break = " " if "\\begin" in text else "; "
    text = re.sub(r"(?<=\S)(?<![-+=,:.(\[{$\\])[ \t]*\n\s*(?![-+=\s)\]}$]|\\[\])]|\\end)", line_break, text)
    if re.fullmatch(r"[^-+=^\\(]*\d%? [A-Za-z ]*[A-Z]{3}[A-Za-z .]*", text):  # 4 PLUM TARTS is no product
        text = re.sub(r"\b[A-Z]{2,}\b", lambda word: word[0] if is_unit(word[0]) else word[0].lower(), text)
    if re.search("[A-Za-z]{3}|[万亿]", text):
        text = _spelled_numbers(text)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    if column := re.fullmatch(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}", text.strip()):
        text = "({})".format(column[1].replace("\\\\", ", "))
    return _THOUSANDS.sub(_join_thousands, _braced_arguments(text)).strip()


def depths(text: str) -> list[int]:
    """How many brackets are open after each character."""
    return list(accumulate((character in OPENERS) - (character in CLOSERS) for character in text))


def split_outside_brackets(text: str, separators: str) -> list[str]:
    """Split at each of these characters that no bracket encloses."""
    cuts = [at for at, depth in enumerate(depths(text)) if depth == 0 and text[at] in separators]
    return [text[start + 1 : end].strip() for start, end in pairwise([-1, *cuts, len(text)])]


def closing(text: str, start: int) -> int:
    """Where the bracket at `start` closes, or -1."""
    return next((at for at, depth in enumerate(depths(text[start:]), start) if depth == 0), -1)


def _unicode(text: str) -> str:
    if text.isascii():
        return text
    # NFKC alone would make 5² into 52, and 3½ into 31⁄2.
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("(?<=[①-⑳])(?=[①-⑳])", ", ", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub(
        "[¼-¾⅐-⅞]", lambda m: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", m[0]).split("⁄")), text
    )
    return unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)


def _spelled_numbers(text: str) -> str:
    text = re.sub(rf"(?i)(?<=\d) ?({'|'.join(_POWERS)})s?", lambda m: rf"\cdot 10^{{{_POWERS[m[1].lower()]}}} ", text)
    text = with_digits(text)
    return re.sub(
        rf"\b(\d+|(?<=and )a)[- ]({'|'.join(_PARTS)})s?$", lambda m: f"{m[1].replace('a', '1')}/{_PARTS[m[2]]}", text
    )


def _braced_arguments(text: str) -> str:
    """`sqrt(…)` and `^(…)` take braces."""
    while match := re.search(r"(\\sqrt(?:\[\d+\])?|\^) ?\(", text):
        if (end := closing(text, match.end() - 1)) < 0:
            break
        text = f"{text[: match.start()]}{match[1]}{{{text[match.end() : end]}}}{text[end + 1 :]}"
    return text


def _join_thousands(match: re.Match[str]) -> str:
    """`1,200` is one number, but `(1,200)` is a pair."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    in_brackets = len(re.findall(r"[(\[]|\\\{", before)) > len(re.findall(r"[)\]]|\\\}", before))
    spaced_commas = ", " in before + after
    return match[0] if in_brackets and not spaced_commas else re.sub("[, ]", "", match[0])
