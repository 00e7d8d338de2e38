"""Rewards with TRL's signature. Nothing here imports torch."""

from vlm_grpo.rewards.flags import RewardFlags as RewardFlags
from vlm_grpo.rewards.functions import REWARDS, RewardFunction
from vlm_grpo.rewards.graders.answer import find_answer
from vlm_grpo.rewards.registry import resolve_reward
from vlm_grpo.rewards.scorer import Scorer as Scorer
from vlm_grpo.rewards.workers.grading import answer_classes as answer_classes

__all__ = ["find_answer", "resolve_reward"]
__all__ += [f"{name}_reward" for name in REWARDS]


def __getattr__(name: str) -> RewardFunction:
    """`math_reward` is the reward `math`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return REWARDS[name.removesuffix("_reward")]
