"""A whole plan, as `vlm-grpo plan` prints it."""

import shlex
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from vlm_grpo.planning import schedule
from vlm_grpo.planning.engine import ROWS, SHARE, memory_share
from vlm_grpo.planning.memory import MARGIN, Memory, host_bytes, memory_of
from vlm_grpo.planning.run import GIB, Run
from vlm_grpo.planning.split import Split, best_split

FORMAT_VERSION = 1


@dataclass
class Plan:
    run: Run
    memory: Memory
    steps: int | None
    checkpoint: float  # bytes
    disk: float | None  # bytes; None if checkpoints pile up for an unknown number of steps
    supply: schedule.Supply
    assumptions: list[str] = field(default_factory=list)
    flags: str | None = None  # with which a run that is too large, or tight, would fit
    commands: list[str] = field(default_factory=list)  # that train with those flags

    @classmethod
    def of(cls, run: Run, args: Any, rows: int | None) -> "Plan":
        memory, steps = memory_of(run), schedule.step_count(run, args, rows)
        supply, disk = schedule.Supply.of(args), schedule.disk_bytes(run, args, steps)
        return cls(run, memory, steps, schedule.checkpoint_bytes(run, args), disk, supply)

    @property
    def time(self) -> schedule.StepTime:
        return schedule.step_time(self.run, self.memory, self.supply)

    @cached_property
    def split(self) -> Split | None:
        return best_split(self.run, self.supply)

    def as_json(self) -> dict[str, Any]:
        memory = self.memory
        sizes = {name: getattr(memory, name) for name in ("weights", "gradients", "optimizer", "reference", "resident")}
        sizes |= {"activations": memory.activations, "engine": memory.engine.total, "peak": memory.peak}
        sizes |= {"reserve": memory.reserve, "gpu": memory.device, "host": host_bytes(self.run)}
        sizes |= {"checkpoint": self.checkpoint, "disk": self.disk}
        return {
            "version": FORMAT_VERSION,
            "fits": memory.fits,
            **{f"{name}_gib": size and round(size / GIB, 6) for name, size in sizes.items()},
            "spare_share": round(memory.spare, 4),
            "engine_cache_tokens": memory.engine.cache_tokens,
            "max_tokens_per_micro_batch": memory.budget,
            "parameters": self.run.model.parameters,
            "trainable_parameters": self.run.model.trainable,
            "ranks": self.run.ranks,
            "steps": self.steps,
            "seconds_per_step": float(f"{self.time.total:.3g}"),
            "recommended_split": self.split and asdict(self.split),
            "suggested_flags": shlex.split(self.flags) if self.flags else None,
            "suggested_commands": self.commands or None,
            "assumptions": self._all_assumptions(),
        }

    def __str__(self) -> str:
        assumptions = ["Assumptions", *(f"  - {line}" for line in self._all_assumptions())]
        return "\n\n".join("\n".join(lines) for lines in (self._memory(), self._run(), assumptions, self._verdict()))

    def _memory(self) -> list[str]:
        run, memory, batch = self.run, self.memory, self.memory.batch
        if not run.use_vllm:
            engine = "Transformers, during a rollout only"
        elif run.colocated:
            engine = "vLLM, " + ("asleep during an update" if run.vllm_enable_sleep_mode else "held all the time")
        else:
            engine = f"vLLM, on {self._engine_gpus() * self.supply.machines} more GPU(s); not in the peak"
        rows = [
            ("weights", memory.weights, f"{run.model.parameters:,} parameters"),
            ("gradients", memory.gradients, f"{run.model.trainable:,} parameters are trained"),
            ("optimiser", memory.optimizer, run.optim),
            ("reference", memory.reference, ""),
            ("activations", memory.activations, f"a micro-batch of {batch.tokens:,} tokens, or the optimiser's step"),
            ("engine", memory.engine.total, engine),
            ("peak", memory.peak, "during a rollout" if memory.peak == memory.generating else "during an update"),
            ("reserve", memory.reserve, "CUDA, NCCL and fragmentation" if run.on_gpu else ""),
        ]
        sharding = f"ZeRO-{run.stage}" if run.stage else "no sharding"
        title = f"Memory per {'GPU' if run.on_gpu else 'rank'}, with {run.ranks} rank(s) and {sharding}"
        return [title, *(f"  {name:12}{size / GIB:7.2f} GiB  {note}".rstrip() for name, size, note in rows)]

    def _engine_gpus(self) -> int:
        """On each machine, beside the ranks' own."""
        dedicated = self.run.use_vllm and not self.run.colocated
        return self.run.vllm_tensor_parallel_size * self.supply.engines if dedicated else 0

    def _run(self) -> list[str]:
        run, time, split = self.run, self.time, self.split
        fastest = split and f"{split.describe(self.supply.machines)}: about {split.speedup:.1f}× the rows per second"
        disk = "all are kept" if self.disk is None else f"{self.disk / 1e9:,.1f} GB on disk at most, with the model"
        parts = f"generation {time.generation:.1f}, weight sync {time.sync:.1f}, training {time.training:.1f}"
        whole = f"; {self.steps * time.total / 3600:,.1f} hours in all" if self.steps else ""
        steps = f"{self.steps:,}" if self.steps else "unknown without a data set or --max_steps"
        rows = [
            ("engine cache", f"{self.memory.engine.cache_tokens:,} tokens"),
            ("token budget", self.memory.budget and f"{self.memory.budget:,} per micro-batch"),
            ("host memory", host_bytes(run) and f"{host_bytes(run) / GIB:,.1f} GiB, over all ranks"),
            ("checkpoint", f"{self.checkpoint / 1e9:,.1f} GB; {disk}"),
            ("steps", f"{steps}; each trains on {run.groups_per_update * run.ranks} prompt(s) × {run.num_generations}"),
            ("time per step", f"about {time.total:.1f} s ({parts}){whole}"),
            ("fastest split", fastest),
        ]
        return ["The run", *(f"  {name:15}{value}" for name, value in rows if value)]

    def _all_assumptions(self) -> list[str]:
        run, lengths = self.run, self.run.lengths
        speed = schedule.GPU if run.on_gpu else schedule.CPU
        lines = [
            f"Memory: every prompt has {lengths.prompt:,} tokens, {lengths.images:,} of them for images and videos, "
            f"and every completion has {lengths.completion:,}.",
            f"Weights have {8 * run.weight_bytes} bits, and products are computed in {8 * run.compute_bytes} bits.",
            f"Time: {speed.name}, with completions of half the limit on average, and no time for rewards, validation "
            "or saving. It can be wrong by a factor of two or more.",
        ]
        if run.use_vllm and run.on_gpu:
            lines.insert(2, f"vLLM takes {memory_share(run):g} of a GPU.")
        if run.use_vllm and (others := sorted(run.vllm_engine_kwargs.keys() - {SHARE, ROWS})):
            lines.append(f"These vllm_engine_kwargs do not change vLLM's memory: {', '.join(others)}.")
        machines = self.supply.machines
        if run.on_gpu and (gpus := run.ranks // machines + self._engine_gpus()) * machines > 1:
            one = f"All {gpus} GPUs are in one machine. For several, pass --machines."
            lines.append(one if machines == 1 else f"Each of the {machines} machines has {gpus} GPU(s).")
        return self.assumptions + lines

    def _verdict(self) -> list[str]:
        lines = [_fit(self.memory)]
        if self.flags:
            lines += ["With these flags it has more room:" if self.memory.fits else "It fits with:", f"  {self.flags}"]
            lines += ["To train with them, run:", *(f"  {command}" for command in self.commands)]
        elif not self.memory.fits:
            lines += [
                "None of the changes that `plan` tries makes it fit. Use larger GPUs or a smaller model, or try a "
                "smaller batch, or a lower --max_prompt_length or --max_pixels."
            ]
        return lines


def _fit(memory: Memory) -> str:
    need = f"{(memory.peak + memory.reserve) / GIB:.1f} of {memory.device / GIB:.1f} GiB"
    if memory.fits:
        return f"The run fits{'' if memory.spare >= MARGIN else ', but only just'}: it needs {need}."
    reasons = [f"It needs {need}." if memory.spare < 0 else None, memory.engine.shortfall]
    return " ".join(["The run does not fit.", *filter(None, reasons)])
