"""An answer character for character, for the metrics in which a full stop or an asterisk counts."""

import json
import re
from typing import Any

from vlm_grpo.markers import with_boxed
from vlm_grpo.rewards.graders.answer import Answer, gold_text, last_boxed, locate_answer, outside_think

MAX_VERBATIM = 100_000  # characters: a page of OCR, or a long list of boxes
_ONE_BOX = r"\$*\\boxed\{\s*\}\$*"  # without its content


def verbatim_answer(completion: str, in_think: bool = False) -> Answer | None:
    """The `<answer>` block, or else the last box, or else all that stands outside `<think>`."""
    text = outside_think(completion, in_think).strip()
    pieces = re.split(r"(</?answer>)", text)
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
