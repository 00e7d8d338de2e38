"""The ways to lay a run out on its GPUs that leave what it learns alone, and the fastest of them that fits."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from vlm_grpo.planning.engine import SHARE, VLLMGpu, longest_sequence, memory_share
from vlm_grpo.planning.memory import Memory, memory_of
from vlm_grpo.planning.run import Run, Zero
from vlm_grpo.planning.schedule import rows_per_second

DEEPSPEED = {"zero2": Zero(2), "zero3": Zero(3), "zero3_offload": Zero(3, True, True)}
SHARES = [number / 20 for number in range(18, 0, -1)]  # of a GPU, for vLLM
ENGINE_SIZES = (1, 2, 4, 8)
FLAG_PRICE = 1.03  # how much faster a layout must be for each further flag

Flags = dict[str, Any]
Accepts = Callable[[Flags], bool]  # whether the command would take these flags together with those that it has


@dataclass(frozen=True)
class Layout:
    """A run, and the flags that make it from the given one."""

    run: Run
    engine_gpus: int  # that each machine has left for dedicated engines
    flags: Flags = field(default_factory=dict)

    def changed(self, fields: dict[str, Any] | None = None, **flags: Any) -> "Layout":
        """A flag sets the run's field of its name, if there is one. `fields` are any others that follow from it."""
        own = {name: value for name, value in flags.items() if hasattr(self.run, name)}
        new = {name: value for name, value in flags.items() if name not in own or getattr(self.run, name) != value}
        return Layout(replace(self.run, **own | (fields or {})), self.engine_gpus, self.flags | new)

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

    def __str__(self) -> str:
        return shlex.join(self.words)


Choice = Callable[[Layout], Iterable[Layout]]  # the alternatives to a layout in one respect


def combined(layouts: Sequence[Layout], *choices: Choice) -> list[Layout]:
    found = list(layouts)
    for choice in choices:
        found += [other for layout in found for other in choice(layout)]
    return found


def fastest(starts: Sequence[Layout], accepts: Accepts) -> Layout | None:
    """Of those that leave a margin; or else of those that fit; or else the nearest to fitting."""

    def merit(layout: Layout) -> tuple[bool, bool, float]:
        memory = layout.memory
        if not memory.fits:
            return False, False, memory.spare - bool(memory.engine.shortfall)
        return memory.fits_well, True, rows_per_second(layout.run, memory) / FLAG_PRICE ** len(layout.flags)

    layouts = combined(starts, _budgets, _recomputation, _half_weights, _sharding, _engines, _fp8, _contexts)
    possible = (each for each in layouts if each.run.engine_gpus <= each.engine_gpus and not each.run.engine_fault)
    return next((layout for layout in sorted(possible, key=merit, reverse=True) if accepts(layout.flags)), None)


def _budgets(layout: Layout) -> Iterator[Layout]:
    if layout.run.max_tokens_per_micro_batch != "auto":
        yield layout.changed(max_tokens_per_micro_batch="auto")


def _recomputation(layout: Layout) -> Iterator[Layout]:
    if (share := layout.run.checkpointed_share) < 1:
        flags: Flags = {"gradient_checkpointing_kwargs": {}} if share else {"gradient_checkpointing": True}
        yield layout.changed({"checkpointed_share": 1.0}, **flags)


def _half_weights(layout: Layout) -> Iterator[Layout]:
    """For an adapter's frozen base, which mixed precision rounds anyway."""
    run = layout.run
    if run.model.adapter and run.loaded_bytes == 4 and run.mixed_precision and not run.deepspeed:
        yield layout.changed({"loaded_bytes": 2}, dtype="bfloat16")


def _sharding(layout: Layout) -> Iterator[Layout]:
    run = layout.run
    if run.on_gpu and not run.quantized_bits and not run.offloads_weights:
        for name, zero in DEEPSPEED.items():
            if zero.stage > run.stage or zero.offloads_weights:
                yield layout.changed({"deepspeed": zero}, deepspeed=name)


def _engines(layout: Layout) -> Iterator[Layout]:
    """Dedicated engines take the GPUs that the ranks leave. With none left, the engine shares the ranks' own."""
    run, free = layout.run, layout.engine_gpus
    if not run.on_gpu:
        return
    stacks = [stack for stack in (run.model.text, run.model.vision) if stack]
    sizes = [n for n in ENGINE_SIZES if n == 1 or all(s.splits_over(n) and s.inner % n == 0 for s in stacks)]
    nearest_first = sorted(SHARES, key=lambda share: abs(share - memory_share(run)))
    if run.use_vllm and not free:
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
            shares = SHARES[:1] if free else [share for share in nearest_first if least < share < most]
            yield from (_with_share(placed, share) for share in shares)


def _with_share(layout: Layout, share: float) -> Layout:
    if SHARE in (keywords := layout.run.vllm_engine_kwargs):
        return layout.changed(vllm_engine_kwargs=keywords | {SHARE: share})
    return layout.changed(vllm_gpu_memory_utilization=share)


def _fp8(layout: Layout) -> Iterator[Layout]:
    """Only for a policy that is quantised itself, whose engine's base is not exact in any case."""
    run = layout.run
    if run.on_gpu and run.use_vllm and run.quantized_bits and not run.vllm_quantization:
        yield layout.changed(vllm_quantization="fp8")


def _contexts(layout: Layout) -> Iterator[Layout]:
    run = layout.run
    if run.use_vllm and (run.vllm_max_model_length or 0) > (enough := longest_sequence(run, as_flagged=False)):
        yield layout.changed(vllm_max_model_length=enough)
