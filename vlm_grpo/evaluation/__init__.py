"""Measuring a policy on held-out rows: during training, and as `vlm-grpo eval`."""

from vlm_grpo.evaluation.sets import ValidationSet, validation_sets
from vlm_grpo.evaluation.validation import Validation, validate

__all__ = ["Validation", "ValidationSet", "validate", "validation_sets"]
