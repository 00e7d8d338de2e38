"""From a command's flags to a policy, in one process."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.data import Examples, drop_bad_rows
from vlm_grpo.data.media_counts import most_images, most_videos
from vlm_grpo.data.video_counts import first_of_each_kind
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import LocalLockstep, Lockstep
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.engines.vllm.settings import VLLMSettings, check_vllm
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.policy import Policy
from vlm_grpo.families import Family, family_from_pretrained
from vlm_grpo.families.adapters import adapter_config, merge
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.tools import Toolbox


def open_family(args: PolicyFlags, toolbox: Toolbox | None = None) -> Family:
    """Everything that can be checked before the weights are read."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError(
            "This command runs in one process, so start it without a launcher. For several GPUs, pass --use_vllm true "
            "and --vllm_tensor_parallel_size."
        )
    if args.use_vllm:
        check_vllm(_vllm_settings(args), local_ranks=1)
    family = family_from_pretrained(
        args.model_name_or_path,
        trust_remote_code=args.trust_remote_code,
        revision=args.model_revision,
        **args.prompt_limits,
    )
    if toolbox:
        toolbox.attach(family, _context_length(args, family))
    return family


def usable_examples(rows: Dataset, family: Family, args: PolicyFlags) -> Examples:
    style = args.prompt_style
    examples = Examples(drop_bad_rows(rows, family.encode, style) if args.skip_bad_rows else rows, style)
    for index in first_of_each_kind(examples.dataset):
        family.encode(examples[index])
    return examples


@contextmanager
def open_policy(
    args: PolicyFlags, family: Family, sets: Iterable[Examples], log_dir: Path, toolbox: Toolbox | None = None
) -> Iterator[Policy]:
    """`toolbox` is the one that `open_family` was given."""
    toolbox, datasets = toolbox or Toolbox.of(None), [examples.dataset for examples in sets]
    images = most_images(*datasets)
    if args.use_vllm:
        family.check_vllm_images(images, toolbox.max_images)
    model = _load_model(args, family)
    engine: Lockstep
    if args.use_vllm:  # the model stays in host memory, from where the engine gets its weights
        from vlm_grpo.engines.vllm.flow import VLLMFlow
        from vlm_grpo.engines.vllm.lockstep import VLLMLockstep

        settings = replace(
            _vllm_settings(args),
            max_model_length=_context_length(args, family),
            max_images=images + toolbox.max_images,
            max_videos=most_videos(*datasets),
            several_turns=bool(toolbox),
            log_dir=log_dir,
        )
        shared = (settings, family, model, Ranks())
        engine = VLLMFlow(*shared, wrap=toolbox.wrap) if toolbox else VLLMLockstep(*shared)
    else:
        if torch.cuda.is_available():
            model.cuda()
        engine = LocalLockstep(TransformersEngine(model, family), wrap=toolbox.wrap)
    policy = Policy(model, family, args.max_completion_length, args.per_device_eval_batch_size, engine)
    try:
        yield policy
    finally:
        policy.engine.close()


def _context_length(args: PolicyFlags, family: Family) -> int:
    if args.max_prompt_length:
        return args.max_prompt_length + args.max_completion_length
    return family.config.get_text_config().max_position_embeddings


def _load_model(args: PolicyFlags, family: Family) -> Any:
    path, source = args.model_name_or_path, (args.trust_remote_code, args.model_revision)
    dtype: Any = "float32" if args.dtype == "auto" and not torch.cuda.is_available() else args.dtype
    if not adapter_config(path):
        return load_model(path, dtype, *source)
    if not args.use_vllm:  # unmerged, as in training, so that no part of a small update is rounded away
        return load_model(path, dtype, *source).get_base_model()
    dtype = family.config.dtype or torch.float32 if dtype == "auto" else getattr(torch, dtype)
    return merge(load_model(path, torch.float32, *source), dtype)[0]


def _vllm_settings(args: PolicyFlags) -> VLLMSettings:
    return VLLMSettings(
        alone=True,
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        gpu_memory_utilization=args.vllm_gpu_memory_utilization,
        model_impl=args.vllm_model_impl,
        trust_remote_code=args.trust_remote_code,
        engine_kwargs=args.vllm_engine_kwargs or {},  # type: ignore[arg-type]
    )
