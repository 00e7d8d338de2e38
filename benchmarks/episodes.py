"""Episodes with two crops each, against stock GRPOTrainer at its best micro-batch: python -m benchmarks.episodes"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, LogitsProcessorList

from benchmarks.contestants import Contestant, one_row, quiet, steering
from benchmarks.step import fastest_micro_batch, race
from benchmarks.workloads import EPISODES, MODELS, Workload, arithmetic_ratio
from tests.training.scripts import TEMPLATES, Script, look, looking, save_with_tools, scripted

MAX_PIXELS = 2048 * 32 * 32
SMALLEST = Workload(400, ((96, 64),), 2, 300, crops=((64, 64),) * 2)  # to warm up on, and for testing the benchmark


class EpisodeContestant(Contestant):
    """Each side runs its own tool loop. A script decides the tokens, so that both make the same episodes."""

    keywords = {"tools": [look]}

    def __init__(self, model: str, work: Workload, stock: bool, micro_batch: int | None = None) -> None:
        limits = {"max_completion_length": max(work.lengths) + 1} | ({} if stock else {"max_pixels": MAX_PIXELS})
        super().__init__(model, work, stock, micro_batch, **limits)
        self.script = Script(self.trainer.processing_class.tokenizer, self._turns)
        self.calls = [looking(self.trainer.model.config.model_type, size) for size in work.crops]
        self.least = self._length_with_no_thought()

    def rows(self, model: str, work: Workload) -> tuple[Dataset, list[int]]:
        return one_row(model, work, **self.keywords)

    def update(self) -> float:
        """Preprocessing, the tools, the reference and policy passes, and backward."""
        self._train(scripted(self.trainer, self._turns))
        return self.watch.update

    def step(self) -> float:
        """A whole step: the model also runs for every token of every turn."""
        self._train(self._stock_forced() if self.stock else self._ours_forced())
        return self.watch.step

    def _train(self, writing: Any) -> None:
        self.lengths: list[int] = []
        with quiet(), writing:
            self.trainer.train()
        assert self.lengths == self.work.lengths, f"the episodes have {self.lengths} tokens, and not the workload's"

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.lengths += map(len, completion_ids)
        return super().reward(completion_ids)

    def _turns(self, member: int, text: str = "") -> list[str]:
        """The calls and an answer, each after its share of the tokens that fill the episode up."""
        turns, spare = [*self.calls, ""], self.work.lengths[member] - self.least
        return ["." * ((spare + number) // len(turns)) + turn for number, turn in enumerate(turns)]

    def _length_with_no_thought(self) -> int:
        processor, length = self.trainer.processing_class, len(self.script.tokenizer.encode("#0.")) + 1
        asked = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
        for call, size in zip(self.calls, self.work.crops, strict=True):
            turn = {"role": "assistant", "content": [{"type": "text", "text": f"#0.{call}"}]}
            answered = [*asked, turn, {"role": "tool", "content": look(*size)}]
            before, after = processor.apply_chat_template([asked, answered], add_generation_prompt=True, tokenize=True)
            length += len(after) - len(before)
        return length

    def _ours_forced(self) -> Any:
        turn = cache(lambda prompt, member: self.script.next_turn(prompt.ids, member))
        return steering(lambda x, rows: _favouring(x, [turn(r.job.prompt, r.members[0])[len(r.ids)] for r in rows]))

    @contextmanager
    def _stock_forced(self) -> Iterator[None]:
        generate = self.trainer.model.generate

        def forced(input_ids: Tensor, **inputs: Any) -> Tensor:
            turns = [self.script.next_turn(ids, row) for row, ids in enumerate(input_ids.tolist())]

            def choose(ids: Tensor, logits: Tensor) -> Tensor:
                return _favouring(logits, [turn[min(ids.size(1) - input_ids.size(1), len(turn) - 1)] for turn in turns])

            return generate(input_ids=input_ids, **inputs, logits_processor=LogitsProcessorList([choose]))

        with patch.object(self.trainer.model, "generate", forced):
            yield


def _favouring(logits: Tensor, tokens: list[int]) -> Tensor:
    return logits.scatter(1, torch.tensor(tokens, device=logits.device)[:, None], 1e4)


def save_model(name: str, folder: str) -> None:
    size = MODELS[name]
    with quiet():
        processor = AutoProcessor.from_pretrained(save_with_tools(size.kind, folder, size.text, size.vision))
    processor.image_processor.size["longest_edge"] = MAX_PIXELS
    processor.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [name for name, size in MODELS.items() if size.kind in TEMPLATES]
    parser.add_argument("--model", choices=models, default="narrow-qwen3-vl")
    parser.add_argument("--repeats", type=int, default=3, help="turns of updates, or 0")
    parser.add_argument("--steps", type=int, default=3, help="turns of whole steps, or 0")
    parser.add_argument("--micro_batch", type=int, help="stock's, in place of a search for the best")
    options = parser.parse_args()
    print(f"{options.model}, {torch.get_num_threads()} threads. Ratios are stock's seconds over ours: median (range).")
    with tempfile.TemporaryDirectory() as model:
        save_model(options.model, model)
        print(f"  arithmetic: {arithmetic_ratio(EPISODES, AutoConfig.from_pretrained(model)):.2f}×", flush=True)
        for is_stock in (True, False):
            EpisodeContestant(model, SMALLEST, is_stock).step()
        micro_batch = options.micro_batch or fastest_micro_batch(partial(EpisodeContestant, model), EPISODES)
        stock, ours = EpisodeContestant(model, EPISODES, True, micro_batch), EpisodeContestant(model, EPISODES, False)
        if options.repeats:
            race("update", stock.update, ours.update, options.repeats)
        if options.steps:
            race("whole step", stock.step, ours.step, options.steps)


if __name__ == "__main__":
    main()
