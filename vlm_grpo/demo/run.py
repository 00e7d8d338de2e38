"""Draw, train and measure. The four figures go to the screen and to `demo.json`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data import load_rows
from vlm_grpo.demo.folder import DATA, MODEL
from vlm_grpo.demo.shapes import write_split
from vlm_grpo.errors import Stopped
from vlm_grpo.evaluation.intervals import Estimate, estimate
from vlm_grpo.terminal import library_bars
from vlm_grpo.training.trainer import VLMGRPOTrainer

VERSION = 1
LABELS = {
    "before": "before training",
    "after": "after GRPO",
    "majority": "control: always the most common answer",
    "shuffled": "control: after GRPO, images shuffled",
}
# With this wording SmolVLM already answers with a bare number, so there is no format to learn, only counting.
TEMPLATE = "{question}\nShort answer required."
REWARD = "count"
PROMPTS_PER_STEP = 8
GROUP_SIZE = 8
ANSWER_TOKENS = 5  # a space, a digit, a full stop and the stop token, with one to spare
MOST_PICTURES = 4000  # a longer run sees them again


@dataclass(frozen=True)
class Result:
    """Held-out accuracies."""

    before: Estimate
    after: Estimate
    majority: Estimate
    shuffled: Estimate

    def table(self) -> str:
        figures = {label: getattr(self, name) for name, label in LABELS.items()}
        return "\n".join(
            f"  {label:38}{figure.mean:7.1%}   ({figure.low:.0%} to {figure.high:.0%})"
            for label, figure in figures.items()
        )

    def verdict(self) -> str:
        """Claims no more than the intervals show."""
        if self.after.low <= max(self.majority.high, self.shuffled.high):
            return "The model is not clearly above both controls, so this run does not show that it reads the pictures."
        if self.after.low <= self.before.high:
            return "The model reads the pictures, but this run does not show clearly that training helped."
        return f"GRPO gained {100 * (self.after.mean - self.before.mean):.0f} points, and the model needs the picture."

    def write(self, path: Path, **settings: Any) -> None:
        figures = asdict(self)
        record = {
            "version": VERSION,
            **{name: figure["mean"] for name, figure in figures.items()},
            "intervals": {name: [figure["low"], figure["high"]] for name, figure in figures.items()},
            **settings,
        }
        path.write_text(json.dumps(record, indent=2) + "\n")


def run_demo(model: str, folder: Path, steps: int, held_out_size: int, seed: int) -> Result:
    train_rows = load_rows(write_split(folder / DATA, "train", min(steps * PROMPTS_PER_STEP, MOST_PICTURES), seed))
    held_out_rows = load_rows(write_split(folder / DATA, "validation", held_out_size, seed))
    trainer = VLMGRPOTrainer(model, [REWARD], _config(folder, steps, seed), train_rows, held_out_rows)
    trainer.train()
    with library_bars(shown=False):
        trainer.save_model(str(folder / MODEL))
    if trainer.stopping.has_stopped:
        raise Stopped(f"The demo was stopped at step {trainer.state.global_step}. Run it again.")
    [verdict] = trainer.validator.verdicts.values()
    assert verdict.commonest is not None and verdict.shuffled is not None  # every row has an answer and an image
    before, after = map(estimate, verdict.scores())
    return Result(before, after, verdict.commonest, verdict.shuffled)


def _config(folder: Path, steps: int, seed: int) -> VLMGRPOConfig:
    return VLMGRPOConfig(
        output_dir=str(folder),
        seed=seed,
        max_steps=steps,
        question_template=TEMPLATE,
        max_pixels=256 * 256,
        freeze_vision_tower=True,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=PROMPTS_PER_STEP * GROUP_SIZE,
        max_completion_length=ANSWER_TOKENS,
        learning_rate=3e-5,
        warmup_steps=min(2, steps - 1),
        # The model is small enough for full precision with every activation kept, on any device.
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        eval_steps=steps,
        save_strategy="no",
        report_to="none",
    )
