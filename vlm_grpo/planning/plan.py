"""A whole plan, as `vlm-grpo plan` prints it."""

import shlex
from dataclasses import replace
from functools import cached_property
from typing import Any

from vlm_grpo.planning import schedule
from vlm_grpo.planning.disk import checkpoint_bytes, disk_bytes, step_count
from vlm_grpo.planning.engine import ROWS, SHARE, memory_share
from vlm_grpo.planning.layouts import Layout
from vlm_grpo.planning.memory import host_bytes, memory_of
from vlm_grpo.planning.run import GIB, Run
from vlm_grpo.planning.split import Split, fastest_split

FORMAT_VERSION = 1
USUAL_STALENESS = 4


class Plan:
    def __init__(self, run: Run, rows: int | None, advice: Layout | None, assumptions: list[str]) -> None:
        """`advice` is the layout that was chosen, or one with which a run that is too large, or tight, would fit."""
        self.run, self.advice, self.assumptions = run, advice, assumptions
        self.memory, self.steps = memory_of(run), step_count(run.args, rows)
        self.time = schedule.step_time(run, self.memory)
        self.checkpoint, self.disk = checkpoint_bytes(run), disk_bytes(run, rows)
        self.commands: list[str] = []  # that train with the advice

    @cached_property
    def split(self) -> dict[str, Any] | None:
        """With rollouts that run ahead, and each rank's batch unchanged. None with no dedicated engine, or no fit."""
        run, usual = self.run, max(USUAL_STALENESS, 2 * self.run.updates_per_rollout - 1)
        staleness = usual if run.args.max_staleness is None else run.args.max_staleness
        given = Split(run.ranks // run.machines, run.args.vllm_data_parallel_size)

        def speed(split: Split) -> float:
            ahead = run.with_flags(max_staleness=staleness, vllm_data_parallel_size=split.engines)
            other = replace(ahead, ranks=split.ranks * run.machines)
            memory = memory_of(other)
            return schedule.rows_per_second(other, memory) * (memory.fits if split == given else memory.fits_well)

        if not run.engine_gpus or not speed(best := fastest_split(given, run.args.vllm_tensor_parallel_size, speed)):
            return None
        found = {"ranks": best.ranks * run.machines, "engines": best.engines, "max_staleness": staleness}
        return found | {"speedup": speed(best) / schedule.rows_per_second(run, self.memory)}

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
            "layers_not_recomputed": memory.spared_layers,
            "parameters": self.run.model.parameters,
            "trainable_parameters": self.run.model.trainable,
            "ranks": self.run.ranks,
            "gpus": self.run.gpus,
            "steps": self.steps,
            "seconds_per_step": float(f"{self.time.total:.3g}"),
            "recommended_split": self.split,
            "suggested_flags": self.advice and self.advice.words,
            "suggested_commands": self.commands or None,
            "assumptions": self._all_assumptions(),
        }

    def __str__(self) -> str:
        assumptions = ["Assumptions", *(f"  - {line}" for line in self._all_assumptions())]
        return "\n\n".join("\n".join(lines) for lines in (self._memory(), self._run(), assumptions, self._verdict()))

    def _memory(self) -> list[str]:
        run, memory, batch = self.run, self.memory, self.memory.batch
        if not run.args.use_vllm:
            engine = "Transformers, during a rollout only"
        elif run.colocated:
            engine = "vLLM, " + ("asleep during an update" if run.args.vllm_enable_sleep_mode else "held all the time")
        else:
            engine = f"vLLM, on {run.engine_gpus * run.machines} more GPU(s); not in the peak"
        rows = [
            ("weights", memory.weights, f"{run.model.parameters:,} parameters"),
            ("gradients", memory.gradients, f"{run.model.trainable:,} parameters are trained"),
            ("optimiser", memory.optimizer, run.args.optim.value),
            ("reference, teacher" if run.teacher else "reference", memory.reference, ""),
            ("activations", memory.activations, f"a micro-batch of {batch.tokens:,} tokens, or the optimiser's step"),
            ("engine", memory.engine.total, engine),
            ("peak", memory.peak, "during a rollout" if memory.peak == memory.generating else "during an update"),
            ("reserve", memory.reserve, "CUDA, NCCL and fragmentation" if run.on_gpu else ""),
        ]
        sharding = f"ZeRO-{run.zero.stage}" if run.zero.stage else "no sharding"
        title = f"Memory per {'GPU' if run.on_gpu else 'rank'}, with {run.ranks} rank(s) and {sharding}"
        return [title, *(f"  {name:12}{size / GIB:7.2f} GiB  {note}".rstrip() for name, size, note in rows)]

    def _run(self) -> list[str]:
        run, time, split = self.run, self.time, self.split
        update = f"{run.groups_per_update * run.ranks} prompt(s) × {run.args.num_generations}"
        fastest = split and (
            f"--ranks {split['ranks']} --vllm_data_parallel_size {split['engines']} --max_staleness "
            f"{split['max_staleness']}: about {split['speedup']:.1f}× the rows per second"
        )
        spared = self.memory.spared_layers
        disk = "all are kept" if self.disk is None else f"{self.disk / 1e9:,.1f} GB on disk at most, with the model"
        parts = f"generation {time.generation:.1f}, weight sync {time.sync:.1f}, training {time.training:.1f}"
        whole = f"; {self.steps * time.total / 3600:,.1f} hours in all" if self.steps else ""
        steps = f"{self.steps:,}" if self.steps else "unknown without a data set or --max_steps"
        rows = [
            ("engine cache", f"{self.memory.engine.cache_tokens:,} tokens"),
            ("token budget", self.memory.budget and f"{self.memory.budget:,} per micro-batch"),
            ("recomputation", spared and f"skipped in {spared} of {run.model.text.depth} layers, with spare memory"),
            ("host memory", host_bytes(run) and f"{host_bytes(run) / GIB:,.1f} GiB, over all ranks"),
            ("checkpoint", f"{self.checkpoint / 1e9:,.1f} GB; {disk}"),
            ("steps", f"{steps}; each trains on {update}"),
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
            f"Weights have {run.quantized_bits or 8 * run.weight_bytes} bits, and products {8 * run.compute_bytes}.",
            f"Time: {speed.name}, with completions of half the limit on average, and no time for rewards, validation "
            "or saving. It can be wrong by a factor of two or more.",
        ]
        if run.args.use_vllm and run.on_gpu:
            lines.insert(2, f"vLLM takes {memory_share(run):g} of a GPU.")
        if run.args.use_vllm and (others := sorted(run.engine_kwargs.keys() - {SHARE, ROWS})):
            lines.append(f"These vllm_engine_kwargs do not change vLLM's memory: {', '.join(others)}.")
        if run.args.use_vllm and run.model.adapter and run.why_merged:
            lines.append(f"Each sync merges the adapter and sends the whole model, because {run.why_merged}.")
        if run.tool_images:
            lines.append("Completions are all images from tools. For text tools, pass --max_tool_images 0.")
        if self.advice and self.advice.run.zero.offloads_weights and not run.zero.offloads_weights:
            host = host_bytes(self.advice.run)
            lines.append(f"The host has {host / GIB:,.0f} GiB of memory free, for zero3_offload.")
        if run.on_gpu and run.machines > 1:
            lines.append(f"Each of the {run.machines} machines has {run.gpus // run.machines} GPU(s).")
        elif run.on_gpu and run.gpus > 1:
            lines.append(f"All {run.gpus} GPUs are in one machine. For several, pass --machines.")
        return self.assumptions + lines

    def _verdict(self) -> list[str]:
        lines = [self.memory.verdict]
        if advice := self.advice:
            heading = "With these flags it has more room:" if self.memory.fits else "It fits with:"
            heading = "This is the fastest layout that fits. Its flags:" if advice.run is self.run else heading
            run, seconds = advice.run, schedule.step_time(advice.run, advice.memory).total
            lines += [heading, f"  {shlex.join(advice.words) or 'none beyond those given'}"]
            lines += [f"A step of {run.groups_per_update * run.ranks} prompt(s) then takes about {seconds:.1f} s."]
            lines += ["To train with them, run:", *(f"  {command}" for command in self.commands)]
        elif not self.memory.fits:
            lines += [
                "None of the changes that `plan` tries makes it fit. Use larger GPUs or a smaller model, or try a "
                "smaller batch, or a lower --max_prompt_length or --max_pixels."
            ]
        return lines
