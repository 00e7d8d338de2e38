"""From the flags of `vlm-grpo train` to a trainer."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from trl import ModelConfig

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.config.shared import ModelFlags
from vlm_grpo.config.train import RewardArguments
from vlm_grpo.data import DataArguments
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.families import Family
from vlm_grpo.flags import flag
from vlm_grpo.records import Example, Prompt
from vlm_grpo.rewards.registry import resolve_rewards
from vlm_grpo.rewards.scorer import check_reward_flags
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.inputs import load_inputs, model_keywords
from vlm_grpo.training.trainer import VLMGRPOTrainer


@dataclass
class ModelArguments(ModelFlags, ModelConfig):
    lora_dropout: float = flag(0.0, "LoRA's dropout. Above 0, the trained policy differs from the sampling one.")


FLAG_GROUPS = (ModelArguments, DataArguments, RewardArguments, VLMGRPOConfig)


def build_trainer(
    model: ModelConfig, data: DataArguments, rewards: RewardArguments, args: VLMGRPOConfig
) -> VLMGRPOTrainer:
    ranks = Ranks(args.ddp_timeout)
    with ranks.together():
        toolbox = Toolbox.of(args)
        check_reward_flags(resolve_rewards(*toolbox.with_rewards(rewards.reward_funcs, args.reward_weights)), args)

    def encoder(family: Family) -> Callable[[Example], Prompt]:
        toolbox.attach(family)  # the tools' descriptions count towards a prompt's length
        return family.encode

    inputs = load_inputs(model, data, args, ranks, encoder)
    with model_keywords(model, args) as keywords:
        trainer = VLMGRPOTrainer(
            reward_funcs=rewards.reward_funcs,
            tools=toolbox,
            args=args,
            train_dataset=inputs.train_set,
            eval_dataset=inputs.eval_sets or None,
            processing_class=inputs.family.processor,
            **keywords,
        )
    trainer.run_flags = asdict(model) | asdict(data) | asdict(rewards)
    return trainer
