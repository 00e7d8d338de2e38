"""Rewards with TRL's signature. Nothing here imports torch."""

from vlm_grpo.rewards.flags import RewardFlags as RewardFlags
from vlm_grpo.rewards.functions import *  # noqa: F403  (each NAME_reward)
from vlm_grpo.rewards.graders.answer import find_answer
from vlm_grpo.rewards.registry import REWARDS, resolve_reward
from vlm_grpo.rewards.scorer import Scorer as Scorer
from vlm_grpo.rewards.workers.grading import answer_classes as answer_classes

__all__ = ["find_answer", "resolve_reward"]
__all__ += [f"{name}_reward" for name in REWARDS]
