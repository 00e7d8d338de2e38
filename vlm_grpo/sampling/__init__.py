"""Which prompts come next. No torch, and no communication: every rank makes the same calls on its own copy."""

from vlm_grpo.sampling.cluster import CurriculumSettings
from vlm_grpo.sampling.curriculum import FrontierCurriculum
from vlm_grpo.sampling.sampler import Outcome, PromptSampler
from vlm_grpo.sampling.uniform import UniformSampler

__all__ = ["CurriculumSettings", "FrontierCurriculum", "Outcome", "PromptSampler", "UniformSampler"]
