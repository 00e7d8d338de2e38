"""The search for flags that make a run fit: the fastest layout, and the least change to what it learns."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from vlm_grpo.config.checks import check_before_parent, check_config
from vlm_grpo.errors import ConfigError
from vlm_grpo.planning.engine import SHARE, VLLMGpu, longest_sequence, memory_share
from vlm_grpo.planning.memory import Memory, memory_of
from vlm_grpo.planning.model import LORA_RANK
from vlm_grpo.planning.run import Run, Zero
from vlm_grpo.planning.schedule import rows_per_second

DEEPSPEED = {"zero2": Zero(2), "zero3": Zero(3), "zero3_offload": Zero(3, True, True)}
SHARES = [number / 20 for number in range(18, 0, -1)]  # of a GPU, for vLLM
ENGINE_SIZES = (1, 2, 4, 8)
FLAG_PRICE = 1.03  # how much faster a layout must be for each further flag
SHORTEST_LIMIT = 256  # tokens of a completion
HARM = {"freeze_vision_tower": 1, "use_peft": 2, "load_in_4bit": 20}
HARM_OF_HALVING = 3  # the limit on completions
PLACING_FLAGS = {"ranks", "vllm_mode", "vllm_tensor_parallel_size", "vllm_data_parallel_size"}  # vllm_device fixes them


@dataclass(frozen=True)
class Layout:
    """A run, and the flags that make it from the given one."""

    run: Run
    engine_gpus: int  # that each machine has left for dedicated engines
    flags: dict[str, object] = field(default_factory=dict)
    fixed: frozenset[str] = frozenset()  # flags that must stay as they were given

    def changed(self, fields: dict[str, Any] | None = None, **flags: object) -> "Layout":
        """`fields` are those of the run that follow from the flags."""
        new = {name: value for name, value in flags.items() if getattr(self.run.args, name, None) != value}
        return replace(self, run=replace(self.run.with_flags(**new), **fields or {}), flags=self.flags | new)

    @property
    def is_allowed(self) -> bool:
        """Whether `train` would take its flags together with the given ones."""
        args = self.run.with_flags(generation_batch_size=None).args  # which follows from the ranks
        try:
            check_before_parent(args)
            check_config(args)
        except ConfigError:
            return False
        return not self.flags.keys() & (self.fixed | (set() if args.vllm_device is None else PLACING_FLAGS))

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.run)

    @property
    def words(self) -> list[str]:
        texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in self.flags.items()}
        return [word for name, text in texts.items() for word in (f"--{name}", text)]

    @property
    def installs(self) -> list[str]:
        """The commands that install what these flags need and the base install lacks."""
        needs = {"use_vllm": "launch/install.sh vllm", "load_in_4bit": "pip install bitsandbytes"}
        return [command for name, command in needs.items() if self.flags.get(name)]


Choice = Callable[[Layout], Iterable[Layout]]  # the alternatives to a layout in one respect


def _combined(layouts: Sequence[Layout], *choices: Choice) -> list[Layout]:
    found = list(layouts)
    for choice in choices:
        found += [other for layout in found for other in choice(layout)]
    return found


def fastest(starts: Sequence[Layout]) -> Layout | None:
    """Of those that leave a margin; or else of those that fit; or else the nearest to fitting."""

    def merit(layout: Layout) -> tuple[bool, bool, float]:
        memory = layout.memory
        if not memory.fits:
            return False, False, memory.spare - bool(memory.engine.shortfall)
        return memory.fits_well, True, rows_per_second(layout.run, memory) / FLAG_PRICE ** len(layout.flags)

    layouts = _combined(starts, _budgets, _recomputation, _half_weights, _sharding, _engines, _fp8, _contexts)
    possible = (each for each in layouts if each.run.engine_gpus <= each.engine_gpus and not each.run.engine_fault)
    return next((layout for layout in sorted(possible, key=merit, reverse=True) if layout.is_allowed), None)


def remedy(starts: Sequence[Layout]) -> Layout | None:
    """The fastest layout of the mildest change that leaves a margin, or failing that of one that fits."""

    def harm(layout: Layout) -> int:
        halvings = starts[0].run.lengths.completion // layout.run.lengths.completion - 1
        return sum(HARM.get(name, 0) for name in layout.flags) + HARM_OF_HALVING * halvings

    changes, tight = _combined(starts, _lora, _frozen_tower, _four_bits, _completions), None
    for level in sorted({harm(change) for change in changes}):
        best = fastest([change for change in changes if harm(change) == level])
        if best and best.memory.fits_well:
            return best
        tight = tight or (best if best and best.memory.fits else None)
    return tight


# ---- choices that leave what is learned alone


def _budgets(layout: Layout) -> Iterator[Layout]:
    if layout.run.args.max_tokens_per_micro_batch != "auto":
        yield layout.changed(max_tokens_per_micro_batch="auto")


def _recomputation(layout: Layout) -> Iterator[Layout]:
    if not layout.run.args.gradient_checkpointing:
        yield layout.changed(gradient_checkpointing=True)
    elif layout.run.checkpointed_share < 1:
        yield layout.changed(gradient_checkpointing_kwargs={})


def _half_weights(layout: Layout) -> Iterator[Layout]:
    """For an adapter's frozen base, which mixed precision rounds anyway."""
    run = layout.run
    if run.model.adapter and run.loaded_bytes == 4 and run.mixed_precision and not run.deepspeed:
        yield layout.changed({"loaded_bytes": 2}, dtype="bfloat16")


def _sharding(layout: Layout) -> Iterator[Layout]:
    run = layout.run
    if run.on_gpu and not run.quantized_bits and not run.zero.offloads_weights:
        for name, zero in DEEPSPEED.items():
            if zero.stage > run.zero.stage or zero.offloads_weights:
                yield layout.changed({"deepspeed": zero}, deepspeed=name)


def _engines(layout: Layout) -> Iterator[Layout]:
    """Dedicated engines take the GPUs that the ranks leave. With none left, the engine shares the ranks' own."""
    run, free = layout.run, layout.engine_gpus
    if not run.on_gpu:
        return
    stacks = [stack for stack in (run.model.text, run.model.vision) if stack]
    sizes = [n for n in ENGINE_SIZES if n == 1 or all(s.splits_over(n) and s.inner % n == 0 for s in stacks)]
    nearest_first = sorted(SHARES, key=lambda share: abs(share - memory_share(run)))
    if run.args.use_vllm and not free:
        yield layout.changed(use_vllm=False, vllm_data_parallel_size=1)
    for size, sleeps in product(sizes, [False] if free else [True, False]):
        if size <= free if free else run.ranks // run.machines % size == 0:
            placed = layout.changed(
                use_vllm=True,
                vllm_mode="dedicated" if free else "colocate",
                vllm_tensor_parallel_size=size,
                vllm_data_parallel_size=free // size or 1,
                vllm_enable_sleep_mode=sleeps,
            )
            yield placed
            # To be quick, try only the shares that lie between the engine's weights and what the ranks always hold.
            least = VLLMGpu.of(placed.run).weights / (2 if run.quantized_bits else 1) / run.device_memory
            most = 1 - layout.memory.between_updates / run.device_memory
            for share in SHARES[:1] if free else [share for share in nearest_first if least < share < most]:
                if SHARE in run.engine_kwargs:
                    yield placed.changed(vllm_engine_kwargs=run.engine_kwargs | {SHARE: share})
                else:
                    yield placed.changed(vllm_gpu_memory_utilization=share)


def _fp8(layout: Layout) -> Iterator[Layout]:
    """Only for a policy that is quantised itself, whose engine's base is not exact in any case."""
    run = layout.run
    if run.on_gpu and run.args.use_vllm and run.quantized_bits and not run.args.vllm_quantization:
        yield layout.changed(vllm_quantization="fp8")


def _contexts(layout: Layout) -> Iterator[Layout]:
    args, enough = layout.run.args, longest_sequence(layout.run, as_flagged=False)
    if args.use_vllm and (args.vllm_max_model_length or 0) > enough:
        yield layout.changed(vllm_max_model_length=enough)


# ---- choices that change it


def _lora(layout: Layout) -> Iterator[Layout]:
    if not (model := layout.run.model).adapter:
        flags = {"use_peft": True, "lora_r": LORA_RANK, "lora_target_modules": "all-linear"}
        with suppress(ValueError):  # a model of the user's own may not be built from its config
            yield layout.changed({"model": model.with_lora}, **flags)


def _frozen_tower(layout: Layout) -> Iterator[Layout]:
    if (model := layout.run.model).trainable_tower:
        yield layout.changed({"model": model.with_frozen_tower()}, freeze_vision_tower=True)


def _four_bits(layout: Layout) -> Iterator[Layout]:
    """The last resort, since it changes the frozen weights. ZeRO-3 cannot shard them."""
    run = layout.run
    if run.on_gpu and run.model.adapter and not run.quantized_bits and run.zero.stage < 3:
        yield layout.changed({"quantized_bits": 4}, load_in_4bit=True)


def _completions(layout: Layout) -> Iterator[Layout]:
    lengths = layout.run.lengths
    for limit in (lengths.completion // divisor for divisor in (2, 4, 8)):
        if limit >= SHORTEST_LIMIT:
            yield layout.changed({"lengths": replace(lengths, completion=limit)}, max_completion_length=limit)
