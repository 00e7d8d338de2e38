"""The plan of a run from its flags, for devices that this machine need not have."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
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
from vlm_grpo.planning.layouts import Layout, fastest, remedy
from vlm_grpo.planning.lengths import Lengths, longest_prompts
from vlm_grpo.planning.model import empty_model, size_of
from vlm_grpo.planning.plan import Plan
from vlm_grpo.planning.run import GIB, Run, Zero, device_memory
from vlm_grpo.tools import Toolbox
from vlm_grpo.training.defaults import adapter_of, choose_dtype

DEFAULT_GPU_GB = 80
ONE_CPU = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None, "deepspeed": None, "ddp_backend": None}
MORE_GPUS = (2, 4, 8, 16, 32, 64)
USUAL_GPUS = 8  # of one machine
Flags = dict[str, Any]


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
        self.__dict__.update(ONE_CPU)
        super().__post_init__()
        self.fp16 = given["fp16"]
        self.bf16 = self.on_gpu and not given["fp16"] if given["bf16"] is None else given["bf16"]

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
    bits = {"quantized_bits": 4 if model.load_in_4bit else 8} if model.load_in_4bit or model.load_in_8bit else {}

    def planned() -> Run:
        """With the flags that have been chosen so far."""
        run = Run.of(args, empty, machines=args.machines, device_memory=memory, deepspeed=args.zero, **bits)
        return replace(run, on_gpu=args.on_gpu, has_delta_kernel=args.on_gpu)  # launch/install.sh brings that

    parameters = size_of(empty).parameters
    choose_for_model(args, parameters, bool(model.use_peft), {}, lambda: _shown(planned(), values).memory.fits)
    lengths, rows, about_data = _read_data(model.model_name_or_path, source, data, values.get("tasks"), args)
    held_out = 0 if data.eval_dataset_name else int(held_out_size(args, rows or 0))
    choose_validation(args, rows, held_out or len(data.eval_dataset_name), {})
    run, assumptions = replace(planned(), lengths=lengths) if lengths else planned(), [about_device, about_data]
    if run.engine_fault:
        raise ConfigError(run.engine_fault)
    if run.deepspeed is None and run.ranks > 1 and not args.gpus:
        assumptions.append("Nothing is sharded. For launch/accelerate_zero3.yaml, pass --deepspeed zero3.")
    shown = _shown(run, values)
    return Plan(shown.run, rows and rows - held_out, _advice(run, shown, values), assumptions)


def _first_config(values: Flags) -> DryConfig:
    """With `--gpus`, for any number of ranks that the batch's flags allow."""
    for ranks in range(values.get("gpus") or 1, 1, -1):
        with suppress(ConfigError):
            return flags_of(DryConfig, {"ranks": ranks} | values)
    return flags_of(DryConfig, values)


def _shown(run: Run, values: Flags) -> Layout:
    """The run as it was given, or as `--gpus` lays it out anew."""
    if not (gpus := values.get("gpus")):
        return Layout(run, run.engine_gpus)
    if chosen := fastest(_starts(run, values, gpus, run.machines)):
        return chosen
    raise ConfigError(
        f"These flags cannot work with gpus={gpus}. Lower --ranks or drop it. max_staleness and overlap_rollouts need "
        "a GPU on each machine for a dedicated engine: drop them, or use more GPUs."
    )


def _advice(run: Run, shown: Layout, values: Flags) -> Layout | None:
    """The flags to print with the plan. Only without `--gpus` may they ask for more GPUs."""
    gpus = values.get("gpus")
    if shown.memory.fits_well:
        return shown if gpus else None
    advice = remedy(_starts(run, values, gpus or run.gpus, run.machines) if run.on_gpu else [shown])
    if gpus:
        return advice
    if shown.memory.fits:
        return advice if advice and advice.memory.fits_well else None
    for more in (count for count in MORE_GPUS if count > run.gpus and run.on_gpu):
        advice = advice or remedy(_starts(run, values, more, max(run.machines, more // USUAL_GPUS)))
    return advice


def _starts(run: Run, values: Flags, gpus: int, machines: int) -> list[Layout]:
    """A layout for each number of ranks that the flags allow. Dedicated engines get the other GPUs."""
    kept, starts = values if values.get("gpus") else {}, []
    fixed = frozenset(["use_vllm"] if kept.get("use_vllm") is False else [])
    for own in range(gpus // machines, 0, -1):
        place = {"ranks": own * machines, "machines": machines}
        with suppress(ConfigError):
            args = flags_of(DryConfig, values | place)
            choose_batch(args, is_small=run.model.parameters < SMALL)
            batch = {name: getattr(args, name) for name in ("per_device_train_batch_size", "steps_per_generation")}
            starts.append(Layout(run.with_flags(**batch), gpus // machines - own, fixed=fixed).changed(place, **place))
    return [start for start in starts if kept.get("ranks") in (None, start.run.ranks)]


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


def _zero(setting: str | dict[str, Any] | None) -> Zero | None:
    if not setting or setting == "none":
        return None
    try:
        config = json.loads(Path(deepspeed_config(setting)).read_bytes()) if isinstance(setting, str) else setting
        return Zero.of(config)
    except ConfigError:
        raise
    except (OSError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ConfigError(f"Cannot read the DeepSpeed config {setting}: {error}. Is it plain JSON?") from error
