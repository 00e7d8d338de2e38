"""The GRPO trainer's config: TRL's flags and ours."""

from dataclasses import dataclass
from typing import Any

from transformers import IntervalStrategy, SchedulerType
from trl import GRPOConfig

from vlm_grpo.config.checks import check_batch, check_before_parent, check_config
from vlm_grpo.config.defaults import choose_batch, first_values
from vlm_grpo.config.machine import on_this_machine
from vlm_grpo.config.train import TrainFlags
from vlm_grpo.errors import ConfigError

ENUMS = {"eval_strategy": IntervalStrategy, "lr_scheduler_type": SchedulerType}
IN_DEEPSPEED = {"learning_rate": ("optimizer.params.lr", "scheduler.params.warmup_max_lr")}


@dataclass
class VLMGRPOConfig(TrainFlags, GRPOConfig):
    """`GRPOConfig` for `VLMGRPOTrainer`. Batch flags count completions, as they do there."""

    _VALID_DICT_FIELDS = [*GRPOConfig._VALID_DICT_FIELDS, "eval_sampling", "curriculum_settings", "vllm_engine_kwargs"]

    def __post_init__(self) -> None:
        if str(self.max_tokens_per_micro_batch).isdigit():
            self.max_tokens_per_micro_batch = int(str(self.max_tokens_per_micro_batch))
        self.chosen = first_values(self)
        self.__dict__.update(self.chosen)
        check_before_parent(self)
        # Each new best is saved, so Transformers' rules for the two schedules do not apply.
        ends_with_best, self.load_best_model_at_end = self.load_best_model_at_end, False
        # TRL wants whole groups in a validation batch. Ours counts prompts, so they always are.
        samples, self.num_generations_eval = self.num_generations_eval, 1  # type: ignore[has-type]
        try:
            with on_this_machine(self):
                super().__post_init__()
        except ConfigError as error:
            if "generation_batch_size (" in str(error):
                check_batch(self)  # says the same, with flags that work
            raise
        self.num_generations_eval, self.load_best_model_at_end = samples, ends_with_best
        self.chosen = {name: getattr(self, name) for name in self.chosen}  # as the parent has converted them
        choose_batch(self)
        check_config(self)

    def set_chosen(self, name: str, value: Any) -> None:
        """Also where the parent has already copied it into a DeepSpeed config."""
        if (deepspeed := getattr(self, "hf_deepspeed_config", None)) and name in IN_DEEPSPEED:
            for section, key in map(deepspeed.find_config_node, IN_DEEPSPEED[name]):
                if section and section.get(key) == getattr(self, name):
                    section[key] = value
        self.chosen[name] = ENUMS[name](value) if name in ENUMS else value
        setattr(self, name, self.chosen[name])

    @property
    def samples_with_support(self) -> bool:
        """Whether log-probs are normalised over the tokens that top-k and top-p left, as vLLM's are."""
        return self.use_vllm and self.vllm_importance_sampling_correction and self.top_k > 0

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    @property
    def prompts_per_rollout(self) -> int:
        return self.generation_batch_size // self.num_generations

    @property
    def updates_per_rollout(self) -> int:
        """In one iteration over it."""
        return self.steps_per_generation // self.gradient_accumulation_steps
