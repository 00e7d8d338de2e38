"""char_count's reward, and an example of a reward in a file of your own. The built-in `boxed` does the same."""

import re
from typing import Any


def last_boxed(completions: list[Any], solution: list[str], **kwargs: Any) -> list[float]:
    """1 if the last \\boxed{...} holds exactly the gold."""
    rewards = []
    for completion, gold in zip(completions, solution, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        boxes = re.findall(r"\\boxed\{([^{}]*)\}", text)
        rewards.append(float(bool(boxes) and boxes[-1].strip() == gold))
    return rewards
