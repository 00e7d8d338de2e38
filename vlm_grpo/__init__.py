"""GRPO for vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm_grpo.config.grpo import VLMGRPOConfig
    from vlm_grpo.tasks import Task
    from vlm_grpo.training.trainer import VLMGRPOTrainer

__version__ = "0.2.0"
__all__ = ["Task", "VLMGRPOConfig", "VLMGRPOTrainer"]

# Imported on first use, so that the rewards and `vlm-grpo --help` do not wait for torch.
_HOMES = {"Task": "tasks", "VLMGRPOConfig": "config.grpo", "VLMGRPOTrainer": "training.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
