"""What `vlm-grpo train` does: the cheap checks, then the model, the run and the report."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import IntervalStrategy
from transformers.utils import logging as transformers_logging
from trl import ModelConfig, get_peft_config, get_quantization_config

from vlm_grpo.data import DataArguments, Examples, drop_bad_rows, load_eval_sets, load_train_set
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family, family_from_pretrained
from vlm_grpo.ranks import Ranks
from vlm_grpo.report import write_report
from vlm_grpo.training.checkpoints import find_checkpoint
from vlm_grpo.training.config import VLMGRPOConfig
from vlm_grpo.training.scorer import resolve_rewards
from vlm_grpo.training.trainer import VLMGRPOTrainer

TERMINATED = 143  # the shell's status for SIGTERM, so that a script does not take a stopped run for a finished one


@dataclass
class ModelArguments(ModelConfig):
    lora_dropout: float = field(
        default=0.0, metadata={"help": "With dropout, the policy that is trained is not quite the one that generated."}
    )


@dataclass
class RewardArguments:
    reward_funcs: list[str] = field(
        default_factory=lambda: ["accuracy", "format"],
        metadata={"help": "Rewards: our names, file.py:function, package.module:function or a reward model's id."},
    )


FLAG_GROUPS = (ModelArguments, DataArguments, RewardArguments, VLMGRPOConfig)


def train(model: ModelConfig, data: DataArguments, rewards: RewardArguments, args: VLMGRPOConfig) -> int:
    with _library_bars(shown=args.process_index == 0):
        trainer = build_trainer(model, data, rewards, args)
    with _library_bars(shown=False):
        trainer.train()
        if trainer.stopping.terminated:
            summary = f"SIGTERM stopped the run at step {trainer.state.global_step}. Use --resume_from_checkpoint auto."
        else:
            trainer.save_model()
            summary = f"Model: {args.output_dir}"
    if trainer.ranks.is_main:
        print(f"{summary}\nReport: {write_report([Path(args.output_dir)])}", file=sys.stderr)
    return TERMINATED if trainer.stopping.terminated else 0


def build_trainer(
    model: ModelConfig, data: DataArguments, rewards: RewardArguments, args: VLMGRPOConfig
) -> VLMGRPOTrainer:
    ranks = Ranks(args.ddp_timeout)
    with ranks.together():
        if not model.model_name_or_path:
            raise ConfigError("No model was given. Pass --model_name_or_path with a hub name or a folder.")
        if (args.eval_on_start or args.eval_strategy != "no") and not data.eval_dataset_name:
            raise ConfigError("eval_strategy and eval_on_start need a validation set. Pass --eval_dataset_name.")
        find_checkpoint(args.resume_from_checkpoint, Path(args.output_dir), args.overwrite_output_dir)
        reward_funcs = resolve_rewards(rewards.reward_funcs, args.reward_weights)
        source = {"trust_remote_code": args.trust_remote_code, "revision": model.model_revision}
        family = family_from_pretrained(model.model_name_or_path, **source, **args.prompt_limits)
        train_set, eval_sets = load_train_set(data), load_eval_sets(data)
    train_set = _screened(train_set, family, data, args, ranks)
    eval_sets = {name: _screened(rows, family, data, args, ranks) for name, rows in eval_sets.items()}
    if eval_sets and args.eval_strategy == "no":
        # A validation set with no schedule of its own is run before the first step, with every save, and at the end.
        args.eval_strategy, args.eval_on_start = IntervalStrategy.STEPS, True
        args.eval_steps = args.eval_steps or args.save_steps
        args.metric_for_best_model = args.metric_for_best_model or "eval_mean"
        args.greater_is_better = args.greater_is_better is not False
    chosen = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": model.attn_implementation}
    args.model_init_kwargs = {name: value for name, value in chosen.items() if value} | (args.model_init_kwargs or {})
    trainer = VLMGRPOTrainer(
        model.model_name_or_path,
        reward_funcs,
        args,
        train_set,
        eval_sets or None,
        processing_class=family.processor,
        quantization_config=get_quantization_config(model),
        peft_config=get_peft_config(model),
    )
    trainer.run_flags = asdict(model) | asdict(data) | asdict(rewards)
    return trainer


def _screened(rows: Any, family: Family, data: DataArguments, args: VLMGRPOConfig, ranks: Ranks) -> Any:
    """Encoding every row is not cheap, so it is done only to drop some. Otherwise the first stands for the rest."""
    if data.skip_bad_rows:
        return drop_bad_rows(rows, family.encode, args.prompt_style, ranks)
    with ranks.together():
        family.encode(Examples(rows, args.prompt_style)[0])
    return rows


@contextmanager
def _library_bars(shown: bool) -> Iterator[None]:
    """Transformers draws a bar on every rank for each load and each save."""
    hide = not shown and transformers_logging.is_progress_bar_enabled()
    if hide:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            transformers_logging.enable_progress_bar()
