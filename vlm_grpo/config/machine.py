"""Defaults that depend on the machine, for both trainers."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate.utils import patch_environment
from transformers import TrainingArguments
from transformers.utils import is_flash_attn_2_available

from vlm_grpo.config.checks import check_checkpointing
from vlm_grpo.errors import ConfigError

DS_CONFIGS = Path(__file__).parents[1] / "ds_configs"


@contextmanager
def on_this_machine(args: TrainingArguments) -> Iterator[None]:
    """Wraps `TrainingArguments.__post_init__`, which sets up the devices. Its refusals become ours."""
    try:
        with patch_environment(**_fit_flags(args)):
            yield
    except ValueError as error:
        raise ConfigError(str(error)) from error
    check_checkpointing(args)
    keep_to_one_gpu(args)


def _fit_flags(args: TrainingArguments) -> dict[str, str]:
    """Returns the environment variables that the set-up needs."""
    on_gpu = torch.cuda.is_available() and not args.use_cpu
    args.dataloader_pin_memory = args.dataloader_pin_memory and on_gpu
    if args.bf16 is None:
        args.bf16 = on_gpu and not args.fp16 and torch.cuda.is_bf16_supported()
    from_launcher = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    if args.deepspeed == "none":
        if from_launcher:
            raise ConfigError(
                "deepspeed=none cannot turn off the DeepSpeed config of `accelerate launch`. Drop the flag, or start "
                "with `torchrun --nproc_per_node N -m vlm_grpo` in place of `vlm-grpo`, for N GPUs."
            )
        args.deepspeed = None
    if isinstance(args.deepspeed, str) and not args.deepspeed.startswith("{"):
        args.deepspeed = deepspeed_config(args.deepspeed)
    with_deepspeed = bool(args.deepspeed) or from_launcher
    if with_deepspeed and args.use_cpu:
        raise ConfigError("use_cpu would silently turn DeepSpeed off. Drop it: with no GPU, ZeRO runs on the CPU.")
    if args.deepspeed and "LOCAL_RANK" not in os.environ:
        raise ConfigError(
            "deepspeed needs a launcher, even on one GPU. Start with `torchrun --nproc_per_node N -m vlm_grpo` in "
            "place of `vlm-grpo`, for N GPUs."
        )
    if with_deepspeed:  # it calls these old names for every parameter, and each call prints a warning
        warnings.filterwarnings(
            "ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated"
        )
    if not on_gpu and (with_deepspeed or int(os.environ.get("WORLD_SIZE", 1)) > 1):
        args.ddp_backend = args.ddp_backend or "gloo"
        args.use_cpu = not with_deepspeed  # without it, CPU processes would each train alone
    return _deepspeed_through_accelerate(args) if args.deepspeed and not on_gpu else {}


def keep_to_one_gpu(args: TrainingArguments) -> None:
    """Call after `__post_init__`. A lone process would spread over every GPU that it sees, the engine's included."""
    if args.n_gpu > 1:
        args._n_gpu = 1
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}


def default_attention(args: TrainingArguments) -> str | None:
    """Without flash attention, Qwen2.5-VL's tower loops over its windows in Python."""
    return "flash_attention_2" if (args.bf16 or args.fp16) and is_flash_attn_2_available() else None


def _deepspeed_through_accelerate(args: TrainingArguments) -> dict[str, str]:
    """Given `deepspeed`, Transformers ignores `ddp_backend`, and each CPU rank would take itself for the only one."""
    if not isinstance(args.deepspeed, str) or not os.path.isfile(args.deepspeed):
        raise ConfigError("With no GPU, deepspeed must be a file or a shipped config's name.")
    path, args.deepspeed = args.deepspeed, None
    switches = dict.fromkeys(["ACCELERATE_USE_DEEPSPEED", "ACCELERATE_DEEPSPEED_ZERO3_INIT"], "true")
    return switches | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": path}


def deepspeed_config(name: str) -> str:
    shipped = {path.stem: str(path) for path in sorted(DS_CONFIGS.glob("*.json"))}
    if name not in shipped and not os.path.isfile(name):
        raise ConfigError(f"deepspeed={name!r} is neither a file nor a shipped config ({', '.join(shipped)}).")
    return shipped.get(name, name)
