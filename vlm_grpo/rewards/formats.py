"""Rewards for a completion's form and length. They take linear time, so they need no worker."""

import re

from vlm_grpo.errors import RewardError
from vlm_grpo.markers import ANSWER, BOXES, END_THINK, THINK, with_think_tags
from vlm_grpo.rewards.attempts import Attempt

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def has_blocks(names: tuple[str, ...], attempt: Attempt) -> float:
    tags = [tag for name in names for tag in (f"<{name}>", f"</{name}>")]
    pieces = re.split(f"({'|'.join(tags)})", _whole_text(attempt), maxsplit=len(tags) + 1)
    inside, outside = pieces[2::4], pieces[0::4]
    return float(pieces[1::2] == tags and all(map(str.strip, inside)) and not any(map(str.strip, outside)))


def tag_credit(attempt: Attempt) -> float:
    """A quarter for each of the four tags that occurs exactly once."""
    return sum(_whole_text(attempt).count(tag) == 1 for tag in _TAGS) / len(_TAGS)


def overlong_penalty(attempt: Attempt) -> float:
    """0 until the last `overlong_buffer` tokens before the limit, then falling evenly to -1 at the limit."""
    ids, limit = attempt.columns.get("completion_ids"), attempt.columns.get("max_completion_length")
    if not isinstance(ids, list | tuple) or not isinstance(limit, int) or limit < 1:
        raise RewardError(
            "`overlong` needs `completion_ids` and `max_completion_length`. Give them as columns or, in TRL's trainer, "
            "use functools.partial(overlong_reward, max_completion_length=...)."
        )
    buffer = attempt.columns.get("overlong_buffer")
    buffer = max(1, limit // 5) if buffer is None else buffer
    if not isinstance(buffer, int | float) or not 0 < buffer <= limit:
        raise RewardError(f"overlong_buffer is {buffer!r}. Give a number of tokens from 1 to the limit, {limit}.")
    return max(-1.0, min(0.0, (limit - buffer - len(ids)) / buffer))


def _whole_text(attempt: Attempt) -> str:
    """A think block that the chat template has closed counts as written, and a family's own box as answer tags."""
    opening = f"{THINK}-{attempt.opening}" if attempt.opening.startswith(END_THINK) else attempt.opening
    thought, closed, said = with_think_tags(opening + attempt.text).rpartition(END_THINK)
    is_boxed = ANSWER not in said and any(all(said.count(mark) == 1 for mark in pair) for pair in BOXES.values())
    return thought + closed + (f"{ANSWER}{said}</answer>" if is_boxed else said)
