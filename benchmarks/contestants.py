"""Stock GRPOTrainer and ours, set up to do the same work one step at a time."""

import gc
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoProcessor, LogitsProcessorList, TrainerCallback
from transformers.utils import is_flash_attn_2_available
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workloads import ModelSize, Workload
from tests import tiny
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.engines.driver import Driver
from vlm_grpo.engines.function import FunctionEngine
from vlm_grpo.engines.hf.sampler import Draw, Row, Sampler
from vlm_grpo.packing import cpu_linear

ON_GPU = torch.cuda.is_available()


class Stopwatch(TrainerCallback):
    """Seconds from a step's start to the end of its backward pass, and to the end of its optimiser step."""

    start = update = step = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.update = now() - self.start

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step = now() - self.start


class Contestant:
    keywords: dict[str, Any] = {}  # further arguments of the trainer

    def __init__(self, model: str, work: Workload, stock: bool, micro_batch: int | None = None, **flags: Any) -> None:
        cpu_linear.IS_FASTER = False  # both sides get the same matrix products, so that a ratio shows the method
        self.work, self.stock, self.watch = work, stock, Stopwatch()
        self.folder = tempfile.TemporaryDirectory()
        rows, self.prompt_ids = self.rows(model, work)
        gc.collect()  # an earlier contestant may still hold the GPU
        attention = "flash_attention_2" if is_flash_attn_2_available() else "sdpa"
        micro_batch = micro_batch or work.completions
        flags = {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": work.completions // micro_batch,
            "num_generations": work.completions,
            "max_completion_length": max(work.lengths),
            "max_steps": 1,
            "beta": 0.04,
            "learning_rate": 0.0,
            "save_strategy": "no",
            "bf16": ON_GPU,
            "model_init_kwargs": {"dtype": "bfloat16" if ON_GPU else "float32", "attn_implementation": attention},
            **({} if stock else {"overwrite_output_dir": True}),
            **flags,
        }
        config, trainer = (GRPOConfig, GRPOTrainer) if stock else (VLMGRPOConfig, VLMGRPOTrainer)
        with quiet():
            args = config(self.folder.name, **flags)
            self.trainer = trainer(model, self.reward, args, rows, callbacks=[self.watch], **self.keywords)
        self.eos = self.trainer.eos_token_ids[0]

    def rows(self, model: str, work: Workload) -> tuple[Dataset, list[int]]:
        return one_row(model, work)

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return by_length(completion_ids)

    def update(self) -> float:
        """Preprocessing, the reference and policy passes, and backward, on fixed rollouts."""
        if self.stock:
            fixed: Any = patch.object(self.trainer, "rollout_func", self.fixed_rollouts)
        else:
            engine = Driver(FunctionEngine(lambda prompts: self.fixed_rollouts(prompts, self.trainer)))
            fixed = patch.object(self.trainer, "engine", engine)
        with quiet(), fixed:
            self.trainer.train()
        return self.watch.update

    def step(self) -> float:
        """A whole step, in which each completion is made to end at its fixed length."""
        with quiet(), self._stock_lengths() if self.stock else self._our_lengths():
            self.trainer.train()
        logged = self.trainer.state.log_history
        [mean] = [line["completions/mean_length"] for line in logged if "completions/mean_length" in line]
        assert abs(mean - sum(self.work.lengths) / self.work.completions) < 1e-3, "the two sides' work differs"
        return self.watch.step

    def make_resident(self) -> None:
        """Hold what is held from the second step on: the optimiser's state, and weights that were only mapped."""
        for weight in self.trainer.ref_model.parameters():
            weight.sum()
        for weight in self.trainer.model.parameters():
            weight.grad = torch.zeros_like(weight)
        self.trainer.create_optimizer().step()
        self.trainer.model.zero_grad()

    def resident_bytes(self) -> int:
        if ON_GPU:
            gc.collect()
            return torch.cuda.memory_allocated()
        moments = [tensor for state in self.trainer.optimizer.state.values() for tensor in state.values()]
        return sum(t.nbytes for t in (*self.trainer.model.parameters(), *self.trainer.ref_model.parameters(), *moments))

    def fixed_rollouts(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        completions = [[(7 * at + n) % 200 for at in range(n - 1)] + [self.eos] for n in self.work.lengths]
        return {"prompt_ids": [self.prompt_ids] * len(prompts), "completion_ids": completions, "logprobs": None}

    def _end_on_time(self, logits: Tensor, rows: Tensor | list[int], step: int) -> Tensor:
        due = torch.tensor(self.work.lengths, device=logits.device)[rows] == step + 1
        logits[:, self.eos] = torch.where(due, 1e4, -1e4)
        return logits

    def _our_lengths(self) -> Any:
        return steering(lambda x, rows: self._end_on_time(x, [row.members[0] for row in rows], len(rows[0].ids)))

    def _stock_lengths(self) -> Any:
        steps = iter(range(max(self.work.lengths)))
        ends = LogitsProcessorList([lambda ids, logits: self._end_on_time(logits, torch.arange(len(ids)), next(steps))])
        return patch.object(self.trainer.model, "generate", partial(self.trainer.model.generate, logits_processor=ends))


def steering(change: Callable[[Tensor, list[Row]], Tensor]) -> Any:
    """Within the block, our engine draws from changed logits. `change` gets a row of its own for each completion."""
    draw = Sampler.draw

    def steered(sampler: Sampler, logits: Tensor, rows: list[Row]) -> list[list[Draw]]:
        singles = [replace(row, members=[member]) for row in rows for member in row.members]
        if len(singles) > len(rows):
            logits = logits[[place for place, row in enumerate(rows) for _ in row.members]]
        draws = iter(draw(sampler, change(logits, singles), singles))
        return [[next(draws)[0] for _ in row.members] for row in rows]

    return patch.object(Sampler, "draw", steered)


def save_model(size: ModelSize, folder: str) -> None:
    with torch.device("cuda" if ON_GPU else "cpu"), quiet():  # where billions of random weights take seconds
        model, processor = tiny.build(size.kind, size.text, size.vision)
    with quiet():
        model.to(torch.bfloat16 if ON_GPU else torch.float32).save_pretrained(folder)
        processor.save_pretrained(folder)


def by_length(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """No two are equal, so no group is skipped."""
    return [float(len(ids) ** 2 + sum(ids)) for ids in completion_ids]


def one_row(model: str, work: Workload, **template: Any) -> tuple[Dataset, list[int]]:
    """A data set of one row whose prompt has exactly the workload's tokens, and those tokens."""
    processor = AutoProcessor.from_pretrained(model)
    images = [tiny.noise_image(number, size) for number, size in enumerate(work.images)]

    def tokens(text: str) -> list[int]:
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
        turns = [[{"role": "user", "content": content}]]
        return list(processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=True, **template)[0])

    text = "x" * (work.prompt_tokens - len(tokens("")))  # a token a byte
    row = {"prompt": [{"role": "user", "content": text}], **({"images": images} if images else {})}
    return Dataset.from_dict({name: [value] for name, value in row.items()}), tokens(text)


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def quiet() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
