"""Updates and seconds until a tiny model names an image's colour, by staleness: python -m benchmarks.staleness"""

import argparse
import tempfile
from typing import Any

from datasets import Dataset
from PIL import Image
from transformers import TrainerCallback

from benchmarks.contestants import quiet
from tests import tiny
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer

COLOURS = {"r": "red", "g": "lime", "b": "blue", "y": "yellow"}
GOAL, MOST_UPDATES = 0.9, 150


class StopAtGoal(TrainerCallback):
    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        control.should_training_stop |= metrics["eval_mean"] >= GOAL


def pictures(count: int, first_seed: int) -> Dataset:
    letters = [list(COLOURS)[row % len(COLOURS)] for row in range(count)]
    images = [
        Image.blend(Image.new("RGB", (56, 56), COLOURS[letter]), tiny.noise_image(first_seed + row, (56, 56)), 0.4)
        for row, letter in enumerate(letters)
    ]
    prompt = [{"role": "user", "content": "Colour?"}]
    return Dataset.from_dict({"prompt": [prompt] * count, "image": images, "solution": letters})


def learn(model: str, staleness: int, seed: int, learning_rate: float) -> str:
    tokenizer = tiny.byte_tokenizer(tiny.QWEN_TOKENS)
    others = sorted(set(range(len(tokenizer))) - set(tokenizer("".join(COLOURS))["input_ids"]))
    with tempfile.TemporaryDirectory() as output, quiet():
        args = VLMGRPOConfig(
            output,
            use_vllm=True,
            max_staleness=staleness,
            seed=seed,
            max_steps=MOST_UPDATES,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            per_device_train_batch_size=64,
            max_prompt_length=64,
            max_completion_length=1,
            generation_kwargs={"suppress_tokens": others},
            gradient_checkpointing=False,
            num_generations_eval=8,  # sampled: the likeliest answer is right within a few updates
            eval_strategy="steps",
            eval_steps=2,
            eval_on_start=False,
            save_strategy="no",
        )
        trainer = VLMGRPOTrainer(model, "text", args, pictures(128, 0), pictures(20, 1000), callbacks=[StopAtGoal()])
        trainer.train()
    history = trainer.state.log_history
    seconds = sum([line["step_time"] for line in history if "step_time" in line][1:])  # the first starts the engine
    accuracy = [line["eval_mean"] for line in history if "eval_mean" in line][-1]
    return f"{trainer.state.global_step} ({seconds:.0f} s)" + ("" if accuracy >= GOAL else f", only {accuracy:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        tiny.save("qwen2_vl", model)
        for staleness in options.staleness:
            cells = (learn(model, staleness, seed, options.learning_rate) for seed in options.seeds)
            print(f"| {staleness} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
