"""Measuring a policy on held-out rows: `validate` during training, and `evaluate` with intervals and controls."""

from vlm_grpo.evaluation.evaluation import Evaluation, evaluate
from vlm_grpo.evaluation.policy import Policy
from vlm_grpo.evaluation.sets import ValidationSet, validation_sets
from vlm_grpo.evaluation.validation import Validation, validate

__all__ = ["Evaluation", "Policy", "Validation", "ValidationSet", "evaluate", "validate", "validation_sets"]
