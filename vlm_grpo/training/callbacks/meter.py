"""Where a step's time goes, and how much work it does."""

import resource
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import zip_longest
from operator import sub
from statistics import fmean

import torch
from transformers import PreTrainedModel, TrainerCallback
from trl.trainer.utils import get_peak_flops

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import Work
from vlm_grpo.grpo.meter import Meter

STAGES = ("data", "sync", "generate", "reward", "old", "reference", "policy", "optimizer")
PASSES = {"old": 2, "reference": 2, "policy": 6}  # operations a parameter and token


class StepMeter(Meter, TrainerCallback):
    def __init__(
        self,
        record: Callable[[dict[str, float]], None],
        ranks: Ranks,
        model: PreTrainedModel,
        args: VLMGRPOConfig,
        work: Callable[[], list[Work]],
    ) -> None:
        super().__init__(args.device)
        self.work, self._work_before = work, list[Work]()
        self.split = _split(args, ranks)
        self.record, self.ranks = record, ranks
        weights = {*model.get_decoder().parameters()} - {*model.get_input_embeddings().parameters()}
        weights |= {*model.get_output_embeddings().parameters()}
        self.parameters = sum(getattr(p, "ds_numel", p.numel()) for p in weights)
        self.peak_flops: float | None = None
        if self.device.type == "cuda":
            dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else str(model.dtype).removeprefix("torch.")
            self.peak_flops = get_peak_flops(torch.cuda.get_device_name(self.device), dtype)
        self._started = self._optimizer_started = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.seconds, self.tokens, self._started = defaultdict(float, dict.fromkeys(STAGES, 0.0)), Counter(), self.now()
        self._work_before = self.work()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._optimizer_started = self.now()

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        self.seconds["optimizer"] += self.now() - self._optimizer_started
        elapsed = self.now() - self._started
        everyone = self.ranks.gather((self.tokens, self._peak_bytes()))
        tokens: Counter[str] = sum((tokens for tokens, _ in everyone), Counter())
        metrics = {f"time/{stage}": seconds for stage, seconds in self.seconds.items()} | {
            "step_time": elapsed,
            "perf/tokens_per_second": tokens["unshared"] / elapsed,
            "perf/shared_token_share": 1 - tokens["policy"] / tokens["unshared"] if tokens["unshared"] else 0.0,
            "perf/peak_memory_gb": max(peak for _, peak in everyone) / 1e9,
        }
        if self.peak_flops:
            work = self.parameters * sum(tokens[name] * operations for name, operations in PASSES.items())
            seconds = sum(self.seconds[name] for name in PASSES)
            metrics["perf/mfu"] = work / (seconds * self.peak_flops * self.ranks.size) if seconds else 0.0
        self.record(metrics | self._waiting(elapsed))

    def _waiting(self, elapsed: float) -> dict[str, float]:
        """For runs with vLLM. An engine that started during the step counts from 0."""
        pairs = zip_longest(self.work(), self._work_before, fillvalue=Work(0, 0))
        own = [now if now.steps < then.steps else Work(*map(sub, now, then)) for now, then in pairs]
        if not (engines := self.ranks.concat(own)):
            return {}
        return self.split | {
            "perf/trainer_wait_share": self.seconds["generate"] / elapsed,
            "perf/engine_wait_share": fmean(min(max(1 - work.seconds / elapsed, 0), 1) for work in engines),
            "perf/engine_steps": sum(work.steps for work in engines),
        }

    def _peak_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _split(args: VLMGRPOConfig, ranks: Ranks) -> dict[str, float]:
    """How a machine's devices are divided, for the health check that looks for a faster division."""
    if args.max_staleness is None:
        return {}
    sizes = {"ranks": ranks.local_size, "engines": args.vllm_data_parallel_size}
    return {f"split/{name}": size for name, size in (sizes | {"engine_size": args.vllm_tensor_parallel_size}).items()}
