"""What `vlm-grpo sft` does: the cheap checks, then the model, the run, and a folder that `train` can start from."""

import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import IntervalStrategy
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import ModelConfig, get_peft_config, get_quantization_config

from vlm_grpo.data import DataArguments, Examples, drop_bad_rows, load_eval_sets, load_train_set
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.ranks import Ranks
from vlm_grpo.report import write_report
from vlm_grpo.training.checkpoints import find_checkpoint
from vlm_grpo.training.command import TERMINATED
from vlm_grpo.training.machine import default_attention
from vlm_grpo.training.sft import VLMSFTTrainer
from vlm_grpo.training.sft_batches import Collator
from vlm_grpo.training.sft_config import VLMSFTConfig

FLAG_GROUPS = (ModelConfig, DataArguments, VLMSFTConfig)
ADAPTER = "adapter"

logger = logging.getLogger(__name__)


def warm_start(model: ModelConfig, data: DataArguments, args: VLMSFTConfig) -> int:
    trainer = build_trainer(model, data, args)
    trainer.train()
    if trainer.stopping.terminated:
        summary = f"Stopped by SIGTERM at step {trainer.state.global_step}. Go on with --resume_from_checkpoint auto."
    else:
        _save(trainer, model.model_name_or_path)
        summary = f"Model: {args.output_dir} (give it to `vlm-grpo train` as --model_name_or_path)"
    if trainer.ranks.is_main:
        print(f"{summary}\nReport: {write_report([Path(args.output_dir)])}", file=sys.stderr)
    return TERMINATED if trainer.stopping.terminated else 0


def build_trainer(model: ModelConfig, data: DataArguments, args: VLMSFTConfig) -> VLMSFTTrainer:
    ranks = Ranks(args.ddp_timeout)
    with ranks.together():
        if not model.model_name_or_path:
            raise ConfigError("No model was given. Pass --model_name_or_path with a hub name or a folder.")
        if (args.eval_on_start or args.eval_strategy != "no") and not data.eval_dataset_name:
            raise ConfigError("eval_strategy and eval_on_start need a validation set. Pass --eval_dataset_name.")
        find_checkpoint(args.resume_from_checkpoint, Path(args.output_dir), args.overwrite_output_dir)
        source = {"trust_remote_code": args.trust_remote_code, "revision": model.model_revision}
        family = family_from_pretrained(model.model_name_or_path, **source, **args.prompt_limits)
        train_set, eval_sets = load_train_set(data), load_eval_sets(data)
    collator = Collator(family, args.max_length)
    train_set = _screened(train_set, collator, data, args, ranks)
    eval_sets = {name: _screened(rows, collator, data, args, ranks) for name, rows in eval_sets.items()}
    if ranks.is_main:
        _warn_of_bare_golds(Examples(train_set))
    if eval_sets:
        _schedule_validation(args, next(iter(eval_sets)))
    attention = model.attn_implementation or default_attention(args)
    chosen = {"revision": model.model_revision, "dtype": model.dtype, "attn_implementation": attention}
    args.model_init_kwargs = {name: value for name, value in chosen.items() if value} | (args.model_init_kwargs or {})
    options = {"quantization_config": get_quantization_config(model), "peft_config": get_peft_config(model)}
    trainer = VLMSFTTrainer(model.model_name_or_path, args, family, train_set, eval_sets, **options)
    trainer.run_flags = asdict(model) | asdict(data)
    return trainer


def _screened(rows: Any, collator: Collator, data: DataArguments, args: VLMSFTConfig, ranks: Ranks) -> Any:
    """Encoding every row is not cheap, so it is done only to drop some. Otherwise a few stand for the rest."""
    if data.skip_bad_rows:
        return drop_bad_rows(rows, collator.encode, args.prompt_style, ranks)
    with ranks.together():
        examples = Examples(rows, args.prompt_style)
        answers = zip(examples.column("worked_answer"), examples.column("solution"), strict=True)
        unanswered = [index for index, texts in enumerate(answers) if not any(texts)]
        for index in [*unanswered[:1], 0]:
            collator.encode(examples[index])
    return rows


def _warn_of_bare_golds(examples: Examples) -> None:
    if bare := sum(not text for text in examples.column("worked_answer")):
        logger.warning(
            f"{bare:,} of {len(examples):,} rows have no worked answer, so they teach the model to write the bare "
            "gold, with no reasoning or tags. If that is not meant, add a `worked_answer` column."
        )


def _schedule_validation(args: VLMSFTConfig, first_set: str) -> None:
    if args.eval_strategy == "no":  # as in `train`: before the first step, with every save, and at the end
        args.eval_strategy, args.eval_on_start = IntervalStrategy.STEPS, True
        args.eval_steps = args.eval_steps or args.save_steps
    if args.metric_for_best_model in ("loss", "eval_loss"):  # each set's loss is logged under its name
        args.metric_for_best_model = f"eval_{first_set}_loss"


def _save(trainer: VLMSFTTrainer, base_name: str) -> None:
    """LoRA is merged, since `train` takes a whole model, and its reference must be the warm-started one."""
    if not isinstance(trainer.model, PeftModel):
        trainer.save_model()
        return
    folder = Path(trainer.args.output_dir)
    trainer.save_model(str(folder / ADAPTER))
    with trainer.ranks.together():
        if trainer.ranks.is_main:
            # The model in training may be sharded or quantised, so the adapter goes into a fresh copy on the CPU.
            unset_hf_deepspeed_config()
            loading = trainer.args.model_init_kwargs
            source = {name: loading[name] for name in ("revision", "dtype") if name in loading}
            base = type(trainer.model.get_base_model()).from_pretrained(base_name, **source)
            merged = PeftModel.from_pretrained(base, folder / ADAPTER, torch_device="cpu").merge_and_unload()
            merged.generation_config = trainer.model.generation_config
            merged.save_pretrained(folder)
            trainer.processing_class.save_pretrained(folder)
