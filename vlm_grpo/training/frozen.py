"""The models that score the policy's tokens: the reference of the KL, and a teacher."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from trl.models import prepare_deepspeed
from trl.trainer.utils import add_fused_lm_head, use_adapter

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family, family_from_pretrained, load_family
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.grpo.batches import Trajectories
from vlm_grpo.grpo.passes import Passes
from vlm_grpo.methods.retelling import adopt_prompts
from vlm_grpo.methods.teacher import Teacher


def note_reference(ref_model: Any, model: Any, passes: Passes, groups: Sequence[Trajectories]) -> None:
    """Give each trajectory its `ref_logps`. With LoRA `ref_model` is None: it is `model` less its adapter."""
    passes.cache_features(groups)
    with _without_adapter(model) if ref_model is None else nullcontext(ref_model) as reference:
        bare = passes.policy if ref_model is None else extract_model_from_parallel(ref_model)
        for batch, scores in passes.without_gradient("reference", reference, bare, groups):
            for row, ref_logps in batch.split(scores.logps):
                row.ref_logps = ref_logps


@contextmanager
def _without_adapter(model: PeftModel) -> Iterator[PeftModel]:
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    with use_adapter(model, "ref" if "ref" in model.peft_config else None):
        yield model
    for weight in frozen:  # switching an adapter back on also thaws its layers in a frozen tower
        weight.requires_grad_(False)


def given_teacher(argument: Any, args: VLMGRPOConfig) -> Any:
    """A name, a model or None."""
    teacher = args.teacher_model_name_or_path if argument is None else argument
    name = teacher if teacher is None or isinstance(teacher, str) else teacher.config.name_or_path
    if args.teacher_model_name_or_path not in (None, name):
        raise ConfigError("teacher_model and teacher_model_name_or_path name different models. Drop one of them.")
    args.teacher_model_name_or_path = name  # for the plan and the log
    if teacher is None and (args.teacher_coef, args.teacher_kl) != (type(args).teacher_coef, type(args).teacher_kl):
        raise ConfigError("teacher_coef and teacher_kl need a teacher. Pass --teacher_model_name_or_path.")
    return teacher


def teacher_family(given: Any, student: Family, args: VLMGRPOConfig) -> Family:
    """All that can be checked before its weights are read. `given` is a name or a model."""
    name = given if isinstance(given, str) else given.config.name_or_path
    limits = args.prompt_limits | {"max_prompt_length": None}
    if name:
        family = family_from_pretrained(name, trust_remote_code=args.trust_remote_code, **limits)
    else:  # a model that was never saved has no processor of its own
        family = load_family(given.config, student.processor, **limits)
    adopt_prompts(student, family, name)
    ours, theirs = (each.config.get_text_config().vocab_size for each in (student, family))
    if theirs < ours and args.teacher_kl == "full":
        raise ConfigError(
            f"The teacher's head has {theirs:,} rows, and the student's {ours:,}. Use --teacher_kl sampled."
        )
    return family


def load_teacher(given: Any, student: Passes, accelerator: Accelerator) -> Teacher:
    args = student.args
    family = teacher_family(given, student.family, args)
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    model = load_model(given, dtype, args.trust_remote_code) if isinstance(given, str) else given
    model.eval().requires_grad_(False)
    bare = model.get_base_model() if hasattr(model, "peft_config") else model
    add_fused_lm_head(bare, temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
    model = prepare_deepspeed(model, accelerator) if args.deepspeed_plugin else model.to(args.device)
    return Teacher(model, Passes(bare, family, args, student.ranks, student.meter, accelerator.autocast), student)
