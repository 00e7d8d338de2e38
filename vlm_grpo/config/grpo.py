"""The GRPO trainer's config: TRL's flags and ours."""

from dataclasses import dataclass

from trl import GRPOConfig

from vlm_grpo.config.checks import check_batch, check_before_parent, check_config
from vlm_grpo.config.machine import on_this_machine
from vlm_grpo.config.train import TrainFlags
from vlm_grpo.errors import ConfigError


@dataclass
class VLMGRPOConfig(TrainFlags, GRPOConfig):
    """`GRPOConfig` for `VLMGRPOTrainer`. Batch flags count completions, as they do there."""

    _VALID_DICT_FIELDS = [*GRPOConfig._VALID_DICT_FIELDS, "eval_sampling", "curriculum_settings", "vllm_engine_kwargs"]

    def __post_init__(self) -> None:
        if str(self.max_tokens_per_micro_batch).isdigit():
            self.max_tokens_per_micro_batch = int(str(self.max_tokens_per_micro_batch))
        check_before_parent(self)
        if self.metric_for_best_model is None and self.eval_strategy != "no":  # type: ignore[has-type]
            self.metric_for_best_model = "eval_mean"
        # TRL wants whole groups in a validation batch. Ours counts prompts, so they always are.
        samples, self.num_generations_eval = self.num_generations_eval, 1  # type: ignore[has-type]
        try:
            with on_this_machine(self):
                super().__post_init__()
        except ConfigError:
            raise
        except ValueError as error:
            if "generation_batch_size (" in str(error):
                check_batch(self)  # says the same, with flags that work
            raise ConfigError(str(error)) from error
        self.num_generations_eval = samples
        check_config(self)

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
