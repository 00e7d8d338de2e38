"""From the flags of `vlm-grpo sft` to a trainer, and from the trainer to a folder that `train` can start from."""

import logging
from dataclasses import asdict
from pathlib import Path

import torch
from peft import PeftModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import ModelConfig

from vlm_grpo.checkpoints.folders import model_written_whole
from vlm_grpo.data import DataArguments, Examples
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.adapters import merge
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.tools.recorded import Recordings
from vlm_grpo.training.inputs import RowLoader, model_keywords, open_family
from vlm_grpo.training.sft.batches import Collator
from vlm_grpo.training.sft.config import VLMSFTConfig
from vlm_grpo.training.sft.trainer import VLMSFTTrainer

FLAG_GROUPS = (ModelConfig, DataArguments, VLMSFTConfig)
ADAPTER = "adapter"

logger = logging.getLogger(__name__)


def build_trainer(model: ModelConfig, data: DataArguments, args: VLMSFTConfig) -> VLMSFTTrainer:
    ranks = Ranks(args.ddp_timeout)
    if (args.eval_on_start or args.eval_strategy != "no") and not data.eval_dataset_name:
        raise ConfigError("eval_strategy and eval_on_start need a validation set. Pass --eval_dataset_name.")
    family = open_family(model, args, ranks)
    collator = Collator(family, args.max_length, Recordings(family, args))
    loader = RowLoader(data, args.prompt_style, collator.encode, ranks)
    train_set, eval_sets = loader.training_set(), loader.validation_sets()
    with ranks.together():
        for rows in (train_set, *eval_sets.values()):
            _refuse_unanswered(Examples(rows, args.prompt_style), collator)
    if ranks.is_main:
        _warn_of_bare_golds(Examples(train_set))
    with model_keywords(model, args) as keywords:
        trainer = VLMSFTTrainer(args, collator, train_set, eval_sets, **keywords)
    trainer.run_flags = asdict(model) | asdict(data)
    return trainer


def _refuse_unanswered(examples: Examples, collator: Collator) -> None:
    for index, texts in enumerate(zip(examples.column("worked_answer"), examples.column("solution"), strict=True)):
        if not any(texts):
            collator.encode(examples[index])


def _warn_of_bare_golds(examples: Examples) -> None:
    targets = [examples.column(name) for name in ("worked_answer", "tool_turns") if name in examples.column_names]
    if bare := sum(not any(row) for row in zip(*targets, strict=True)):
        logger.warning(
            f"{bare:,} of {len(examples):,} rows have no worked answer, so they teach the model to write the bare "
            "gold, with no reasoning or tags. If that is not meant, add a `worked_answer` column."
        )


def save_merged(trainer: VLMSFTTrainer) -> None:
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
            dtype = trainer.args.model_init_kwargs.get("dtype")
            dtype = getattr(torch, dtype) if dtype in ("bfloat16", "float16") else torch.float32
            merged, _ = merge(load_model(str(folder / ADAPTER), torch.float32, trainer.args.trust_remote_code), dtype)
            merged.generation_config = trainer.model.generation_config
            with model_written_whole(folder) as scratch:
                merged.save_pretrained(scratch)
                trainer.processing_class.save_pretrained(scratch)
