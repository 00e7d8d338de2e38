"""The plan of a run from its flags, for devices that this machine need not have."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from trl import ModelConfig, get_peft_config

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.config.machine import deepspeed_config
from vlm_grpo.data import DataArguments, Examples, load_train_set
from vlm_grpo.data.load import train_shards
from vlm_grpo.engines.vllm.settings import check_settings
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.families import family_from_pretrained, shares_prompt
from vlm_grpo.planning import GIB, Lengths, Run, Zero, empty_model, longest_prompts, size_of
from vlm_grpo.planning.memory import host_bytes
from vlm_grpo.planning.plan import Plan
from vlm_grpo.planning.remedies import OFFLOAD, flags_that_fit
from vlm_grpo.planning.run import bytes_of
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.engines import vllm_settings
from vlm_grpo.training.fitting import device_memory

DEFAULT_GPU_GB = 80
ONE_CPU = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None, "deepspeed": None, "ddp_backend": None}
MORE_RANKS = (2, 4, 8, 16, 32, 64)


@dataclass
class DryConfig(VLMGRPOConfig):
    """The trainer's config with all of its checks, which counts on `ranks` ranks and sets up no device."""

    ranks: int = 1
    gpu_memory_gb: float | None = None

    def __post_init__(self) -> None:
        if self.ranks < 1:
            raise ConfigError(f"ranks={self.ranks} cannot work: it must be 1 or more.")
        if self.gpu_memory_gb is not None and not 0 < self.gpu_memory_gb < float("inf"):
            raise ConfigError(f"gpu_memory_gb={self.gpu_memory_gb} cannot work: give one GPU's memory, such as 80.")
        given = {name: getattr(self, name) for name in ONE_CPU}
        if given["bf16"] and given["fp16"]:
            raise ConfigError("bf16 and fp16 are both set. Drop one of them.")
        self.on_gpu, self.zero = not given["use_cpu"], _zero(given["deepspeed"])
        for name, value in ONE_CPU.items():
            setattr(self, name, value)
        super().__post_init__()
        self.fp16 = given["fp16"]
        self.bf16 = self.on_gpu and not given["fp16"] if given["bf16"] is None else given["bf16"]
        if self.use_vllm:
            check_settings(vllm_settings(self))
            if self.vllm_mode == "colocate" and self.ranks % self.vllm_tensor_parallel_size:
                raise ConfigError(
                    f"A colocated engine spans vllm_tensor_parallel_size={self.vllm_tensor_parallel_size} ranks, and "
                    f"ranks={self.ranks} does not divide by that. Change one of them."
                )

    @property
    def world_size(self) -> int:
        return self.ranks


def dry_config(values: dict[str, Any]) -> DryConfig:
    return DryConfig(**{flag.name: values[flag.name] for flag in fields(DryConfig) if flag.name in values})


def dry_run(model: ModelConfig, data: DataArguments, args: DryConfig, with_flags: Callable[[str], DryConfig]) -> Plan:
    """`with_flags` builds the config again with more flags, so that only flags that pass its checks are suggested."""
    if not model.model_name_or_path:
        raise ConfigError("No model was given. Pass --model_name_or_path with a Hub name or a folder.")
    source: dict[str, Any] = {"trust_remote_code": args.trust_remote_code, "revision": model.model_revision}
    empty = empty_model(model.model_name_or_path, get_peft_config(model), **source)
    size = size_of(empty)
    lengths, rows, about_data = _read_data(model.model_name_or_path, source, data, args)
    memory, about_device = _device(args)
    run = Run.of(
        args,
        size,
        lengths=lengths or Lengths.at_limits(args, size),
        device_memory=memory,
        on_gpu=args.on_gpu,
        deepspeed=args.zero,
        loaded_bytes=bytes_of((args.model_init_kwargs or {}).get("dtype"), empty.config),
        quantized_bits=4 if model.load_in_4bit else 8 if model.load_in_8bit else None,
        packed=args.share_prompt and shares_prompt(empty.config),
    )
    if run.quantized_bits and run.use_vllm:
        raise ConfigError("Quantised weights cannot be sent to vLLM. Drop the quantisation, or use_vllm.")
    plan = Plan.of(run, args, rows)
    plan.assumptions += [about_device, about_data]
    if run.tool_images:
        plan.assumptions.append("Completions are all images from tools. For text tools, pass --max_tool_images 0.")
    if run.deepspeed is None and run.ranks > 1:
        plan.assumptions.append("Nothing is sharded. For launch/accelerate_zero3.yaml, pass --deepspeed zero3.")
    if not plan.memory.fits_well:
        plan.flags = _suggest(run, plan.memory.fits, with_flags)
    if plan.flags and "zero3_offload" in plan.flags:
        host = host_bytes(replace(run, deepspeed=OFFLOAD))
        plan.assumptions.append(f"The host has up to {host / GIB:,.0f} GiB of memory free, for zero3_offload.")
    return plan


def _suggest(run: Run, fits: bool, with_flags: Callable[[str], DryConfig]) -> str | None:
    """Flags for these GPUs, or failing that for more of them."""

    @cache
    def accepts(flags: str) -> bool:
        with suppress(ConfigError):
            return bool(with_flags(flags))
        return False

    if (flags := flags_that_fit(run, accepts)) is not None or fits or not run.on_gpu:
        return flags
    for ranks in (count for count in MORE_RANKS if count > run.ranks):
        flags = flags_that_fit(replace(run, ranks=ranks), accepts)
        if flags is not None and accepts(flags := f"--ranks {ranks} {flags}".strip()):
            return flags
    return None


def _read_data(
    name: str, source: dict[str, Any], data: DataArguments, args: DryConfig
) -> tuple[Lengths | None, int | None, str]:
    """The lengths, the number of rows, and where they come from. A recipe's data may not have been made yet."""
    toolbox = Toolbox.of(args)  # which checks their names
    if not data.dataset_name:
        return None, None, "There is no data set, so the prompts are at the length limit."
    try:
        train_shards(data)
    except DataError as error:
        return None, None, f"The data set was not read, so the prompts are at the length limit. {error}"
    family = family_from_pretrained(name, **source, **args.prompt_limits)
    toolbox.attach(family)  # the tools' descriptions count towards a prompt's length
    examples = Examples(load_train_set(data), args.prompt_style)
    prompts = longest_prompts(examples, family, skips_faults=data.skip_bad_rows) or [family.encode(examples[0])]
    about = f"The data set has {len(examples):,} rows. Prompt lengths are the longest in a sample of them."
    return Lengths.of(prompts, family, args.max_completion_length), len(examples), about


def _device(args: DryConfig) -> tuple[float, str]:
    if not args.on_gpu:
        memory = args.gpu_memory_gb * GIB if args.gpu_memory_gb else device_memory(torch.device("cpu"), args.ranks)
        return memory, f"The run is on the CPU, with {memory / GIB:.1f} GiB for each rank."
    if args.gpu_memory_gb:
        return args.gpu_memory_gb * GIB, f"Each GPU has {args.gpu_memory_gb:g} GiB, and nothing else runs on it."
    if torch.cuda.is_available():
        memory = device_memory(torch.device("cuda"))
        return memory, f"Each GPU has {memory / GIB:.1f} GiB, as on this machine, and nothing else runs on it."
    return DEFAULT_GPU_GB * GIB, f"Each GPU has {DEFAULT_GPU_GB} GiB. For another size, pass --gpu_memory_gb."


def _zero(setting: Any) -> Zero | None:
    if not setting or setting == "none":
        return None
    try:
        is_file = isinstance(setting, str)
        return Zero.of(json.loads(Path(deepspeed_config(setting)).read_bytes()) if is_file else setting)
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ConfigError(
            f"Cannot read the DeepSpeed config {setting}: {error}. Check that it is plain JSON."
        ) from error
