"""Prompts that ask for a think block, on a chat template that closes it by default."""

import pytest
from datasets import Dataset

from tests import tiny
from tests.launching import flags, logged, write_rows
from tests.tools.scripted import real_template
from tests.training.fixtures import make_trainer
from vlm_grpo.cli import main
from vlm_grpo.errors import DataError
from vlm_grpo.families import prompting
from vlm_grpo.families.template import Template

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    model, processor = tiny.build("qwen3_vl")
    processor.chat_template = real_template("qwen3_5_nothink")
    model.save_pretrained(tmp_path / "model"), processor.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_resume_drops_rollouts_that_were_sampled_for_another_prompt(model, tmp_path, monkeypatch, capsys):
    command = flags(model_name_or_path=model, dataset_name=write_rows(tmp_path), output_dir=tmp_path / "out")
    command += flags(reward_funcs="tests.toy_rewards:varied", max_completion_length=4, num_iterations=2)
    command += flags(per_device_train_batch_size=8, resume_from_checkpoint="auto")
    with monkeypatch.context() as patch:  # as the last release wrote it
        patch.setattr(Template, "for_prompt", lambda self, prompt: self)
        patch.setattr(prompting, "instructions", lambda prompt: "")
        assert main(["train", *command, "--max_steps", "1"]) == 0
    assert main(["train", *command, "--max_steps", "2"]) == 0
    assert "dropped, because of the change to their rows or prompts" in "".join(capsys.readouterr())
    assert len(logged(tmp_path / "out/checkpoint-2", "reward")) == 2


def test_thinking_is_not_turned_on_behind_a_rollout_funcs_back(model, tmp_path):
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Reason in <think> tags."}]}] * 4)
    with pytest.raises(DataError, match="enable_thinking"):
        make_trainer(model, tmp_path / "out", rows=rows).train()
