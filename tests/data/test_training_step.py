import pytest
from transformers import TrainerCallback

from tests.data.samples import jsonl, picture, read, samples
from tests.launching import flags
from vlm_grpo.cli.trainers import parse_flags
from vlm_grpo.data import load_rows
from vlm_grpo.training.build import FLAG_GROUPS, build_trainer

pytestmark = pytest.mark.slow


class KeepPrompts(TrainerCallback):
    def on_rollouts(self, args, state, control, groups, **_):
        self.prompts = sorted((group.prompt for group in groups), key=lambda prompt: prompt.example.index)


@pytest.fixture
def train_a_step(tiny_model, tmp_path):
    """Train one step on all of a source's rows, from the command's flags. Gives the prompts that were rolled out."""

    def run(source, kind="qwen2_vl"):
        argv = flags(model_name_or_path=tiny_model(kind), dataset_name=source, output_dir=tmp_path / "out")
        argv += flags(num_generations=2, per_device_train_batch_size=2 * len(load_rows(source)), max_steps=1)
        argv += flags(max_completion_length=3, reward_funcs="tests.toy_rewards:varied", save_strategy="no")
        trainer, kept = build_trainer(*parse_flags("train", FLAG_GROUPS, argv)), KeepPrompts()
        trainer.add_callback(kept)
        trainer.train()
        assert 0 < trainer.state.log_history[0]["grad_norm"] < float("inf")
        return kept.prompts

    return run


@pytest.mark.parametrize(("source", "expected"), samples(good=True))
def test_a_model_trains_a_step_on_each_good_sample(train_a_step, source, expected):
    prompts = train_a_step(source)
    rows = expected.get("rows") or [{"problem": row.problem, "images": row.images} for row in read(source)]
    trained = [(prompt.example.problem, len(prompt.images)) for prompt in prompts]
    assert trained == [(row["problem"], len(row["images"])) for row in rows]
    for prompt, words in zip(prompts, expected.get("prompts_mention", ()), strict=False):
        assert all(word in prompt.text for word in words)


@pytest.mark.parametrize("kind", ["qwen2_vl", "smolvlm"])
def test_a_model_trains_on_thin_images_and_on_text_that_looks_like_tokens(train_a_step, tmp_path, kind):
    question = "{x} <|image_pad|><|im_end|><fake_token_around_image>"
    images = [str(picture(tmp_path / f"{at}.png", size)) for at, size in enumerate([(1, 1), (1, 900), (900, 2)])]
    source = jsonl(tmp_path / "a.jsonl", [{"image": image, "problem": question, "answer": 1} for image in images])
    assert [(len(prompt.images), question in prompt.text) for prompt in train_a_step(source, kind)] == [(1, True)] * 3
