"""From a command's flags to a policy, in one process."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel

from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.data import Examples, drop_bad_rows
from vlm_grpo.data.media_counts import first_of_each_kind
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.build import build_engine, sized
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.devices import check_vllm
from vlm_grpo.engines.vllm.fleet import Fleet
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.policy import Policy
from vlm_grpo.families import Family, family_from_pretrained
from vlm_grpo.families.adapters import merge
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.planning.engine import max_num_seqs
from vlm_grpo.tools import Toolbox


def open_family(args: PolicyFlags, toolbox: Toolbox) -> Family:
    """Everything that can be checked before the weights are read."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError(
            "This command runs in one process, so start it without a launcher. For several GPUs, pass --use_vllm true "
            "and --vllm_tensor_parallel_size."
        )
    if args.use_vllm:
        check_vllm(VLLMSettings.of(args, alone=True), local_ranks=1)
    family = family_from_pretrained(
        args.model_name_or_path,
        trust_remote_code=args.trust_remote_code,
        revision=args.model_revision,
        **args.prompt_limits,
    )
    toolbox.attach(family, args.max_prompt_length and args.max_prompt_length + args.max_completion_length)
    return family


def usable_examples(rows: Dataset, family: Family, args: PolicyFlags) -> Examples:
    style = args.prompt_style
    examples = Examples(drop_bad_rows(rows, family.encode, style) if args.skip_bad_rows else rows, style)
    for index in first_of_each_kind(examples.dataset):
        family.encode(examples[index])
    return examples


@contextmanager
def open_policy(
    args: PolicyFlags, family: Family, sets: Iterable[Examples], log_dir: Path, toolbox: Toolbox
) -> Iterator[Policy]:
    """`toolbox` is the one that `open_family` was given."""
    fleet = None
    dtype = "float32" if args.dtype == "auto" and not torch.cuda.is_available() else args.dtype
    if args.use_vllm:
        settings = sized(VLLMSettings.of(args, alone=True, log_dir=log_dir), family, toolbox, [e.dataset for e in sets])
        fleet = Fleet(replace(settings, max_num_seqs=max_num_seqs(family.config, settings, dtype)), Ranks())
    model = load_model(args.model_name_or_path, dtype, args.trust_remote_code, args.model_revision)
    if isinstance(model, PeftModel):  # merged only if it must be, since that can round a small update away
        must_merge = fleet and not Blueprint.of(model, family, fleet.settings).lora
        model = merge(model, model.dtype)[0] if must_merge else model.get_base_model()
    if torch.cuda.is_available() and not fleet:  # vLLM gets its weights from host memory
        model.cuda()
    with closing(build_engine(model, family, toolbox, fleet)) as engine:
        yield Policy(model, family, args.max_completion_length, args.per_device_eval_batch_size, engine)
