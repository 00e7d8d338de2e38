"""Where a completion states its answer. All of it takes linear time, so it can run in the trainer's process."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from vlm_grpo.markers import with_boxed, with_think_tags
from vlm_grpo.rewards.graders.math.units import is_unit

MAX_ANSWER = 4000  # characters; anything longer is an essay or an attack
MAX_BLOCKS = 16  # distinct answer blocks

_THINK = re.compile(r"(</?think>)")
_ANSWER = re.compile(r"(</?answer>)")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_WRAPPING = re.compile(r"\$|\\[()\[\]]|\*\*|\\[,;! ]")
_OR_BEFORE = re.compile(r"(?:\bor|\bnot|n't|或者?|不是)(?: maybe| possibly| perhaps| \w ?=)?[ (]*$", re.I)
_OR_AFTER = re.compile(r"[ ,(]*(?:or\b|或)", re.I)
_MATH_BEFORE = re.compile(r"(?:[-+/^√<>]|\d|\\sqrt\{|\\frac\{|\}\{|\d ?,)$")
_MATH_AFTER = re.compile(r"[-+/^*√π}]|,? ?\d|\\(?:sqrt|pi|times|cdot|frac)")
_EMPHASIS = re.compile(r"(?<![\w)}*])(\*{1,3}|_{1,3}|`{1,3})(?=[^\s*_`])([^*`]{0,200}?[^\s*_`])\1(?![A-Za-z0-9(*])")
_DELIMITERS = [("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"), ("**", "**"), ("*", "*"), ("`", "`")]
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|emph|underline) ?\{([^{}]*)\}")
MAX_VERBATIM = 100_000  # characters: a page of OCR, or a long list of boxes
_ONE_BOX = r"\$*\\boxed\{\s*\}\$*"  # without its content


@dataclass(frozen=True)
class Answer:
    texts: tuple[str, ...]  # one for each distinct answer block; they have to agree
    bare: bool = False  # nothing marked it as the answer, so a sentence will not do


def locate_answer(completion: str, in_think: bool = False) -> Answer | None:
    """`in_think` says that the chat template wrote the opening `<think>`."""
    visible = with_boxed(outside_think(completion, in_think))
    if "<answer>" in visible:
        return _from_blocks(visible)
    if boxes := _boxes(visible):
        return _marked([_last_box_in_context(visible, boxes)])
    if boxes is None or "</answer>" in visible or len(visible := visible.strip()) > MAX_ANSWER:
        return None
    return Answer((text,), bare=True) if (text := undecorate(visible)) else None


def find_answer(text: str) -> str | None:
    """The answer as the completion wrote it; None if there is none, or if its blocks differ."""
    answer = locate_answer(text)
    if answer is None or len(answer.texts) > 1:
        return None
    found = answer.texts[0]
    is_prose = "\n" in found or len(re.findall(r"(?<!\S)[^\W\d_]{2,}\b(?![_(])", found)) > 2
    return None if answer.bare and is_prose else found


def last_boxed(completion: str) -> Answer | None:
    """The content of the last box, wherever it stands."""
    boxes = _boxes(completion := with_boxed(completion))
    text = completion[boxes[-1][1] : boxes[-1][2]].strip() if boxes else ""
    return Answer((text,)) if 0 < len(text) <= MAX_ANSWER else None


def gold_text(solution: Any) -> str:
    """A gold without its wrapping; empty if there is none."""
    if hasattr(solution, "tolist"):
        solution = solution.tolist()
    if isinstance(solution, float):
        return format(Decimal(repr(solution)), "f") if solution - solution == 0 else ""
    if isinstance(solution, list | tuple) and all(isinstance(item, str) for item in solution):
        solution = ", ".join(solution)
    if isinstance(solution, list | tuple | dict):
        solution = json.dumps(solution, default=str)
    answer = None if solution is None else locate_answer(str(solution))
    return answer.texts[0] if answer and len(answer.texts) == 1 else ""


def undecorate(text: str) -> str:
    """Drop Markdown emphasis, a closing full stop and delimiters around the whole."""
    for _ in range(4):  # the decorations nest in any order
        before, text = text, text.strip()
        if text.endswith((".", "。", "．")) and not re.search(r"(?:right|\d\.\.)\.$", text):
            text = text[:-1].rstrip()
        for opener, closer in _DELIMITERS:
            inner = text[len(opener) : -len(closer)]
            if inner and text.startswith(opener) and text.endswith(closer) and opener not in inner:
                text = inner.strip()
        text = _EMPHASIS.sub(r"\2", text)
        if text == before:
            break
    return text


def unstyle(text: str, pad: str = "") -> str:
    r"""Replace `\text{…}` and its like by their content."""
    for _ in range(3):
        text = _STYLE.sub(rf"{pad}\1", text)
    return text


def outside_think(text: str, inside: bool) -> str:
    pieces = _THINK.split(with_think_tags(text))
    inside = inside or pieces[1:2] == ["</think>"]  # a first tag that closes: the template opened the block
    kept = []
    for piece in pieces:
        if piece in ("<think>", "</think>"):
            inside = piece == "<think>"
        elif not inside:
            kept.append(piece)
    return "\n".join(kept)


def _from_blocks(text: str) -> Answer | None:
    pieces = _ANSWER.split(text)
    blocks: dict[str, None] = {}
    for at in range(1, len(pieces), 2):
        if pieces[at] == "<answer>":
            if pieces[at + 2 : at + 3] != ["</answer>"]:
                return None
            blocks[pieces[at + 1].strip()] = None
    return _marked([_unbox(block) for block in blocks]) if len(blocks) <= MAX_BLOCKS else None


def _marked(texts: list[str]) -> Answer | None:
    cleaned = [undecorate(text) if len(text) <= MAX_ANSWER else "" for text in texts]
    return Answer(tuple(dict.fromkeys(cleaned))) if all(cleaned) else None


def _boxes(text: str) -> list[tuple[int, int, int]] | None:
    """Each outermost box as (start, start of content, end of content); None if one is never closed."""
    found, at = [], 0
    while box := _BOX.search(text, at):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                break
        if depth:
            return None
        found.append((box.start(), box.end(), brace.start()))
        at = brace.end()
    return found


def _without_boxes(text: str, boxes: list[tuple[int, int, int]]) -> str:
    pieces, at = [], 0
    for start, content, end in boxes:
        pieces += [text[at:start], text[content:end]]
        at = end + 1
    return "".join([*pieces, text[at:]])


def _context(text: str, box: tuple[int, int, int]) -> tuple[str, str]:
    """What stands on a box's line, just before it and just after it."""
    before = text[max(0, box[0] - 40) : box[0]].rpartition("\n")[2]
    after = text[box[2] + 1 : box[2] + 41].partition("\n")[0]
    return unstyle(_WRAPPING.sub("", before)), unstyle(_WRAPPING.sub("", after)).strip()


def _last_box_in_context(text: str, boxes: list[tuple[int, int, int]]) -> str:
    """The last box with its unit; empty if it is offered as one of two, or denied."""
    before, after = _context(text, boxes[-1])
    if _OR_BEFORE.search(before) or _OR_AFTER.match(after):
        return ""
    content, unit = text[boxes[-1][1] : boxes[-1][2]], after.rstrip(".。")
    if _BOX.match(content) and content.endswith("}"):
        content = content[content.index("{") + 1 : -1]
    return f"{content} {unit}" if is_unit(unit) and re.search(r"[\d}π]$|\\pi$", content) else content


def _unbox(block: str) -> str:
    boxes = _boxes(block)
    if not boxes:
        return "" if boxes is None else block
    before, after = _context(block, boxes[-1])
    several = len({block[content:end] for _, content, end in boxes}) > 1
    # A box that is part of a larger expression, or one of several, is not the whole answer.
    if several or _MATH_BEFORE.search(before) or _MATH_AFTER.match(after):
        return _without_boxes(block, boxes)
    return _last_box_in_context(block, boxes) or _without_boxes(block, boxes)


def verbatim_answer(completion: str, in_think: bool = False) -> Answer | None:
    """The `<answer>` block, or else the last box, or else all that stands outside `<think>`."""
    text = outside_think(completion, in_think).strip()
    pieces = _ANSWER.split(text)
    if ((bare := len(pieces) == 1) and last_boxed(text)) or with_boxed(text) != text:  # a family's box is never text
        return locate_answer(text)
    if not bare:
        blocks = {block.strip() for block in pieces[2::4]}
        if pieces[1::2] != ["<answer>", "</answer>"] * (len(pieces) // 4) or len(blocks) > 1:
            return None
        text = blocks.pop()
        if (box := last_boxed(text)) and re.fullmatch(_ONE_BOX, "".join(text.rsplit(box.texts[0], 1))):
            text = box.texts[0]
    return Answer((text,), bare) if 0 < len(text) <= MAX_VERBATIM else None


def verbatim_gold(solution: Any) -> str:
    if isinstance(solution, dict) or (
        isinstance(solution, list) and not any(isinstance(item, str) for item in solution)
    ):
        return json.dumps(solution, ensure_ascii=False, default=str)
    if not isinstance(solution, str):
        return gold_text(solution)
    answer = verbatim_answer(solution if "<answer>" in solution else f"<answer>{solution}</answer>")
    return answer.texts[0] if answer else ""
