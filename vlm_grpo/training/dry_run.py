"""The plan of a run from its flags, for devices that this machine need not have."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from trl import ModelConfig

from vlm_grpo.config.defaults import SMALL, choose_batch, choose_for_model, choose_validation, held_out_size
from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.config.machine import deepspeed_config
from vlm_grpo.config.tasks import TaskEntry, for_task
from vlm_grpo.data import DataArguments, Examples, load_train_set
from vlm_grpo.data.load import train_shards
from vlm_grpo.data.prompts import PromptFlags
from vlm_grpo.errors import ConfigError, DataError
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.flags import flags_of
from vlm_grpo.planning.layouts import Flags, Layout, fastest
from vlm_grpo.planning.lengths import Lengths, longest_prompts
from vlm_grpo.planning.memory import memory_of
from vlm_grpo.planning.model import empty_model, size_of
from vlm_grpo.planning.plan import Plan
from vlm_grpo.planning.remedies import remedy
from vlm_grpo.planning.run import GIB, Run, Zero
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.defaults import adapter_of, choose_dtype
from vlm_grpo.training.fitting import accepts, check_engine, device_memory

DEFAULT_GPU_GB = 80
ONE_CPU = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None, "deepspeed": None, "ddp_backend": None}
MORE_GPUS = (2, 4, 8, 16, 32, 64)
USUAL_GPUS = 8  # of one machine


@dataclass
class DryConfig(VLMGRPOConfig):
    """The trainer's config with all of its checks, which counts on `ranks` ranks and sets up no device."""

    ranks: int = 1
    machines: int = 1
    gpus: int | None = None
    gpu_memory_gb: float | None = None

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in ONE_CPU}
        if given["bf16"] and given["fp16"]:
            raise ConfigError("bf16 and fp16 are both set. Drop one of them.")
        self.on_gpu, self.zero = not given["use_cpu"], _zero(given["deepspeed"])
        for name, value in ONE_CPU.items():
            setattr(self, name, value)
        super().__post_init__()
        self.fp16 = given["fp16"]
        self.bf16 = self.on_gpu and not given["fp16"] if given["bf16"] is None else given["bf16"]
        check_engine(self)

    @classmethod
    def of(cls, values: Flags) -> "DryConfig":
        return cls(**{flag.name: values[flag.name] for flag in fields(cls) if flag.name in values})

    @property
    def world_size(self) -> int:
        return self.ranks


def dry_run(model: ModelConfig, data: DataArguments, values: Flags) -> Plan:
    """`values` are the flags that were given."""
    args = _first_config(values)
    _check_devices(args)
    if not model.model_name_or_path:
        raise ConfigError("No model was given. Pass --model_name_or_path with a Hub name or a folder.")
    source: dict[str, Any] = {"trust_remote_code": args.trust_remote_code, "revision": model.model_revision}
    choose_dtype(model, args)
    empty = empty_model(model.model_name_or_path, adapter_of(model, args), **source)
    memory, about_device = _device(args)
    known: dict[str, Any] = {"device_memory": memory, "on_gpu": args.on_gpu, "deepspeed": args.zero}
    known |= {"quantized_bits": 4 if model.load_in_4bit else 8} if model.load_in_4bit or model.load_in_8bit else {}

    def fits() -> bool:
        run = Run.of(args, empty, machines=args.machines, **known)
        return memory_of(_advised(run, args, values)[0] if args.gpus else run).fits

    choose_for_model(args, size_of(empty).parameters, bool(model.use_peft), {}, fits)
    lengths, rows, about_data = _read_data(model.model_name_or_path, source, data, values.get("tasks"), args)
    held_out = 0 if data.eval_dataset_name else int(held_out_size(args, rows or 0))
    choose_validation(args, rows, held_out or len(data.eval_dataset_name), {})
    rows = rows and rows - held_out
    run = Run.of(args, empty, machines=args.machines, **known | ({"lengths": lengths} if lengths else {}))
    if run.engine_fault:
        raise ConfigError(run.engine_fault)
    run, advice = _advised(run, args, values)
    plan = Plan.of(run, args, rows)
    plan.advice, plan.assumptions = advice, [about_device, about_data]
    if run.deepspeed is None and run.ranks > 1 and not args.gpus:
        plan.assumptions.append("Nothing is sharded. For launch/accelerate_zero3.yaml, pass --deepspeed zero3.")
    return plan


def _first_config(values: Flags) -> DryConfig:
    """With `--gpus`, for any number of ranks that the batch's flags allow."""
    for ranks in range(values.get("gpus") or 1, 1, -1):
        with suppress(ConfigError):
            return DryConfig.of({"ranks": ranks} | values)
    return DryConfig.of(values)


def _advised(run: Run, args: DryConfig, values: Flags) -> tuple[Run, Layout | None]:
    """The run to show, which `--gpus` lays out anew, and the flags to print with it."""

    def allowed(flags: Flags) -> bool:
        is_ruled_out = args.gpus and flags.get("use_vllm") and values.get("use_vllm") is False
        return not is_ruled_out and accepts(args, flags)

    given = Layout(run, run.engine_gpus)
    starts = list(_rank_counts(given, values, args.gpus or run.gpus, run.machines)) if run.on_gpu else [given]
    if args.gpus:
        starts = [start for start in starts if values.get("ranks") in (None, start.run.ranks)]
        if not (chosen := fastest(starts, allowed)):
            raise ConfigError(
                f"These flags cannot work with gpus={args.gpus}. Lower --ranks or drop it. max_staleness and "
                "overlap_rollouts need a GPU on each machine for a dedicated engine: drop them, or use more GPUs."
            )
        return chosen.run, chosen if chosen.memory.fits_well else remedy(starts, allowed)
    if given.memory.fits_well:
        return run, None
    advice = remedy(starts, allowed)
    if given.memory.fits:
        return run, advice if advice and advice.memory.fits_well else None
    for gpus in (count for count in MORE_GPUS if count > run.gpus and run.on_gpu):
        machines = max(run.machines, gpus // USUAL_GPUS)
        advice = advice or remedy(list(_rank_counts(given, values, gpus, machines)), allowed)
    return run, advice


def _rank_counts(given: Layout, values: Flags, gpus: int, machines: int) -> Iterator[Layout]:
    """A start for each number of ranks that the batch's flags allow. Dedicated engines get the other GPUs."""
    for own in range(gpus // machines, 0, -1):
        with suppress(ConfigError):
            args = DryConfig.of(values | {"ranks": own * machines})
            choose_batch(args, is_small=given.run.model.parameters < SMALL)
            batch = {name: getattr(args, name) for name in ("per_device_train_batch_size", "steps_per_generation")}
            start = given.changed(batch, ranks=own * machines, machines=machines)
            yield replace(start, engine_gpus=gpus // machines - own)


def _check_devices(args: DryConfig) -> None:
    if args.gpus and not args.on_gpu:
        raise ConfigError("gpus and use_cpu are both set. Drop one of them.")
    name, count = ("gpus", args.gpus) if args.gpus else ("ranks", args.ranks)
    span = args.vllm_tensor_parallel_size if args.use_vllm and args.vllm_mode == "colocate" else 1
    if count % span:
        raise ConfigError(
            f"A colocated engine spans vllm_tensor_parallel_size={span} ranks, and {name}={count} does not divide by "
            "that. Change one of them."
        )
    if args.machines < 1 or count % (args.machines * span):
        counts = ", ".join(str(machines) for machines in range(1, count + 1) if count % (machines * span) == 0)
        raise ConfigError(
            f"machines={args.machines} cannot work: {name}={count} counts all machines, which each have as many"
            f"{' and whole colocated engines' if span > 1 else ''}. Change --{name}, or use one of: {counts}."
        )


def _read_data(
    name: str, source: dict[str, Any], data: DataArguments, tasks: list[TaskEntry] | None, args: DryConfig
) -> tuple[Lengths | None, int | None, str]:
    """The lengths, the number of rows, and where they come from. A recipe's data may not have been made yet."""
    toolbox = Toolbox.of(args)  # which checks their names
    sets = [(for_task(data, entry), for_task(flags_of(PromptFlags, args), entry)) for entry in tasks or [{}]]
    if not sets[0][0].dataset_name:
        return None, None, "There is no data set, so the prompts are at the length limit."
    try:
        for own, _ in sets:
            train_shards(own)
    except DataError as error:
        return None, None, f"The data set was not read, so the prompts are at the length limit. {error}"
    family = family_from_pretrained(name, **source, **args.prompt_limits)
    toolbox.attach(family)  # the tools' descriptions count towards a prompt's length
    prompts, rows = [], 0
    for own, flags in sets:
        examples = Examples(load_train_set(own), flags.prompt_style)
        prompts += longest_prompts(examples, family, skips_faults=own.skip_bad_rows) or [family.encode(examples[0])]
        rows += len(examples)
    about = f"The data set has {rows:,} rows. Prompt lengths are the longest in a sample of them."
    return Lengths.of(prompts, family, args.max_completion_length), rows, about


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
