"""Draw, measure, train, and measure again."""

from pathlib import Path

from tqdm.auto import tqdm

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.data import Examples, PromptStyle, load_rows
from vlm_grpo.demo.folder import DATA, MODEL
from vlm_grpo.demo.result import Result
from vlm_grpo.demo.shapes import write_split
from vlm_grpo.evaluation import Evaluation, Policy, ValidationSet, evaluate
from vlm_grpo.terminal import library_bars
from vlm_grpo.training.trainer import VLMGRPOTrainer

# With this wording SmolVLM already answers with a bare number, so there is no format to learn, only counting.
TEMPLATE = "{question}\nShort answer required."
REWARD = "count"
PROMPTS_PER_STEP = 8
GROUP_SIZE = 8
ANSWER_TOKENS = 5  # a space, a digit, a full stop and the stop token, with one to spare
MOST_PICTURES = 4000  # a longer run sees them again


def run_demo(model: str, folder: Path, steps: int, held_out_size: int, seed: int) -> Result:
    train_rows = load_rows(write_split(folder / DATA, "train", min(steps * PROMPTS_PER_STEP, MOST_PICTURES), seed))
    held_out_rows = load_rows(write_split(folder / DATA, "validation", held_out_size, seed))
    held_out = ValidationSet("shapes", Examples(held_out_rows, PromptStyle(None, TEMPLATE)), 1, 0.0, 1.0)
    trainer = VLMGRPOTrainer(model, [REWARD], args=_config(folder, steps, seed), train_dataset=train_rows)
    policy = Policy(trainer.model, trainer.family, ANSWER_TOKENS, batch_prompts=PROMPTS_PER_STEP)

    before = _measure(policy, held_out, seed, "before training", shuffle_images=False)
    trainer.train()
    with library_bars(shown=False):
        trainer.save_model(str(folder / MODEL))
    after = _measure(policy, held_out, seed, "after GRPO", shuffle_images=True)
    assert after.commonest is not None and after.shuffled is not None  # every row has a gold and an image
    return Result(before.accuracy, after.accuracy, after.commonest, after.shuffled)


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
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )


def _measure(policy: Policy, held_out: ValidationSet, seed: int, label: str, shuffle_images: bool) -> Evaluation:
    answers = len(held_out.examples) * (1 + shuffle_images)
    with tqdm(total=answers, desc=f"Measuring {label}", unit=" pictures", leave=False, disable=None) as bar:
        result = evaluate(policy, held_out, [REWARD], seed, shuffle_images, lambda groups, _: bar.update(len(groups)))
    print(f"Held-out accuracy {label}: {result.accuracy.mean:.1%}", flush=True)
    return result
