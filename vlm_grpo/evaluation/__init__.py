"""Measuring a policy on held-out rows: in training, and with intervals and controls by `evaluate`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm_grpo.evaluation.evaluation import Evaluation, evaluate
    from vlm_grpo.evaluation.policy import Policy
    from vlm_grpo.evaluation.sets import ValidationSet

__all__ = ["Evaluation", "Policy", "ValidationSet", "evaluate"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `vlm-grpo compare` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (import_module(f"{__name__}.{home}") for home in ("sets", "policy", "evaluation"))
    return next(getattr(home, name) for home in homes if hasattr(home, name))
