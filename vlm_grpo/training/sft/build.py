"""From the flags of `vlm-grpo sft` to a trainer, and from the trainer to a folder that `train` can start from."""

from dataclasses import asdict
from pathlib import Path

import torch
from peft import PeftModel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import ModelConfig

from vlm_grpo.checkpoints.export import keep_unused
from vlm_grpo.checkpoints.folders import model_written_whole
from vlm_grpo.data import DataArguments, Examples
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError
from vlm_grpo.families.adapters import base_of, merge
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.families.stored import stored_tensors
from vlm_grpo.markers import ANSWER, END_THINK
from vlm_grpo.tools.recorded import Recordings
from vlm_grpo.training.inputs import RowLoader, model_keywords, open_family
from vlm_grpo.training.sft.batches import Collator
from vlm_grpo.training.sft.config import VLMSFTConfig
from vlm_grpo.training.sft.trainer import VLMSFTTrainer

FLAG_GROUPS = (ModelConfig, DataArguments, VLMSFTConfig)
ADAPTER = "adapter"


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
            _refuse_unfit_answers(Examples(rows, args.prompt_style), collator)
    with model_keywords(model, args) as keywords:
        trainer = VLMSFTTrainer(args, collator, train_set, eval_sets, **keywords)
    trainer.run_flags = asdict(model) | asdict(data)
    return trainer


def _refuse_unfit_answers(examples: Examples, collator: Collator) -> None:
    """One row stands for all whose answers have the same parts."""
    names = [name for name in ("solution", "worked_answer", "tool_turns") if name in examples.column_names]
    firsts: dict[tuple[tuple[bool, ...], ...], int] = {}
    for index, cells in enumerate(zip(*map(examples.column, names), strict=True)):
        kind = tuple((bool(cell), END_THINK in str(cell), ANSWER in str(cell)) for cell in cells)
        firsts.setdefault(kind, index)
    for index in firsts.values():
        collator.encode(examples[index])


def save_merged(trainer: VLMSFTTrainer) -> None:
    """LoRA is merged, since `train` takes a whole model, and its reference must be the warm-started one."""
    if not isinstance(trainer.model, PeftModel):
        trainer.save_model()
        return
    folder = Path(trainer.args.output_dir)
    adapter = str(folder / ADAPTER)
    trainer.save_model(adapter)
    with trainer.ranks.together():
        if trainer.ranks.is_main:
            # The model in training may be sharded or quantised, so the adapter goes into a fresh copy on the CPU.
            unset_hf_deepspeed_config()
            dtype = trainer.args.model_init_kwargs.get("dtype")
            dtype = getattr(torch, dtype) if dtype in ("bfloat16", "float16") else torch.float32
            merged, _ = merge(load_model(adapter, torch.float32, trainer.args.trust_remote_code), dtype)
            merged.generation_config = trainer.model.generation_config
            with model_written_whole(folder) as scratch:
                merged.save_pretrained(scratch)
                trainer.processing_class.save_pretrained(scratch)
                keep_unused(stored_tensors(*base_of(adapter)), scratch)
