"""Each change between a checkpoint and the run that resumes it works and is listed, or is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from tests import tiny
from tests.launching import flags, logged, write_rows
from tests.training.fixtures import GROUP, history, make_trainer, stock_rows
from vlm_grpo.cli import main
from vlm_grpo.errors import CheckpointError
from vlm_grpo.training.sft.batches import Collator

pytestmark = pytest.mark.slow

# Step 1 leaves one update of its rollout unused.
RUN = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "linear", "save_strategy": "steps"}
RUN |= {"per_device_train_batch_size": GROUP, "steps_per_generation": 2, "max_steps": 3, "save_steps": 1}
SEEN = []


def recording(completion_ids, row=None, problem=None, **_):
    SEEN.extend(dict.fromkeys(row or problem))
    return [sum(ids) % 7 for ids in completion_ids]


def build(model, folder, **changes):
    lora = {name.removeprefix("lora:"): changes.pop(name) for name in list(changes) if name.startswith("lora:")}
    keywords = {"peft_config": LoraConfig(**lora)} if lora else None
    return make_trainer(model, folder, keywords=keywords, **{"reward": recording} | RUN | changes)


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    """The first checkpoint of a plain run, of one with a reference, and of one with LoRA."""
    folder = tmp_path_factory.mktemp("runs")
    for name, own in {"plain": {}, "beta": {"beta": 0.1}, "lora": {"lora:r": 2}}.items():
        build(tiny_model("text"), folder / name, **own).train()
    return lambda name="plain": str(folder / name / "checkpoint-1")


@pytest.fixture
def resume(tiny_model, saved, tmp_path):
    def train(name="plain", model=None, **changes):
        trainer = build(model or tiny_model("text"), tmp_path / "run", overwrite_output_dir=True, **changes)
        SEEN.clear()
        trainer.train(saved(name))
        return trainer

    return train


def test_changes_that_cannot_work_are_refused_by_name_and_cost_nothing(resume, tmp_path):
    other = tiny.save("text", tmp_path / "other", seed=1)
    narrow = tiny.save("text", tmp_path / "narrow", text={"intermediate_size": 64})
    renamed = stock_rows(False).map(lambda row: {"row": row["row"] + 10})
    doubled = {"per_device_train_batch_size": 2 * GROUP}
    for name, changes, message in [
        ("plain", {"optim": "sgd", "weight_decay": 0.1}, 'optim was "adamw_torch", and is "sgd"'),
        ("plain", {"adam_beta1": 0.5}, "adam_beta1 was 0.9, and is 0.5"),
        ("plain", {"freeze_vision_tower": True}, "freeze_vision_tower was false, and is true"),
        ("plain", {"seed": 7}, "(?s)seed was 42, and is 7.*--ignore_data_skip"),
        ("plain", doubled, "(?s)per_device_train_batch_size × .* was 3, and is 6.*--ignore_data_skip and --max_steps"),
        ("plain", doubled | {"ignore_data_skip": True, "max_steps": -1}, "--max_steps"),
        ("plain", {"rows": stock_rows(False, [1, 0, 2, 3])}, "the rows are in another order"),
        ("plain", {"rows": renamed}, "4 of the 4 rows are not among the checkpoint's"),
        ("plain", {"model": narrow}, "trainable weights have other names or shapes"),
        ("plain", {"model": other, "beta": 0.1}, "the reference model has other weights"),
        ("beta", {"model": other, "beta": 0.1}, "the reference model has other weights"),
        ("lora", {"lora:r": 4}, "lora_r was 2, and is 4"),
        ("lora", {"lora:r": 2, "lora:lora_alpha": 64}, "lora_alpha was 8, and is 64"),
        ("lora", {"lora:r": 2, "model": other}, "base model has other weights"),
    ]:
        (kept := tmp_path / "run" / "checkpoint-9").mkdir(parents=True, exist_ok=True)
        with pytest.raises(CheckpointError, match=message):
            resume(name, **changes)
        assert kept.exists()


def test_the_advised_flags_let_other_data_and_another_batch_in(resume, capsys):
    changes = {"seed": 7, "per_device_train_batch_size": 2 * GROUP, "rows": stock_rows(False, [3, 2, 1, 0])}
    assert resume(**changes, ignore_data_skip=True).state.global_step == 3 and SEEN == [3, 2, 1, 0]
    assert "The data order starts again" in capsys.readouterr().err


def test_a_moved_model_and_another_split_of_the_batch_give_the_same_run(resume, saved, tiny_model, tmp_path, capsys):
    moved = str(shutil.copytree(tiny_model("text"), tmp_path / "moved"))
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": GROUP, "steps_per_generation": 2 * GROUP}
    found = resume("beta", moved, beta=0.1, save_steps=3, **split).model.state_dict()
    wanted = load_file(Path(saved("beta")).with_name("checkpoint-3") / "model.safetensors")
    assert all(torch.allclose(found[name], wanted[name], atol=1e-4) for name in wanted) and SEEN == [2, 3]
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-3"]
    account = capsys.readouterr().err
    assert f"Resuming {saved('beta')}, at step 1 of 3." in account and "Changed: save_steps was 1, and is 3." in account
    assert "Updates still to be made from the last rollout: 1.\n" in account and "not be checked" not in account


def test_beta_can_be_turned_on_in_mid_rollout_and_a_longer_schedule_counts_at_once(resume, capsys):
    trainer = resume(beta=0.1, max_steps=4)
    assert len(history(trainer, "kl")) == 3 and history(trainer, "learning_rate")[1] == pytest.approx(0.75e-3)
    assert "They are dropped, because of the change to beta." in capsys.readouterr().err


def test_a_rewritten_reward_and_a_corrected_row_are_listed(resume, capsys):
    def recording(completion_ids, **_):
        return [len(ids) for ids in completion_ids]

    resume(reward=recording, rows=stock_rows(False).map(lambda row: {"row": min(row["row"], 2)}))
    account = capsys.readouterr().err
    assert "Changed: the code digest of the reward recording" in account and "the first being row 3" in account


@pytest.mark.parametrize("command", ["train", "sft"])
def test_skip_bad_rows_after_an_error_in_mid_run_trains_on_each_other_row_once(
    tiny_model, tmp_path, capsys, monkeypatch, command
):
    data = Path(write_rows(tmp_path, (1,), repeats=12))
    settings = flags(model_name_or_path=tiny_model(), dataset_name=data, use_cpu=True, resume_from_checkpoint="auto")
    settings += flags(max_prompt_length=300, disable_tqdm=True, freeze_vision_tower=True)
    if command == "train":
        settings += flags(reward_funcs=f"{__name__}:recording", num_generations=2, max_completion_length=2)
        settings += flags(per_device_train_batch_size=4, num_train_epochs=1)
    else:
        settings += flags(per_device_train_batch_size=2, num_train_epochs=1, question_template="")
        collate = Collator.__call__
        monkeypatch.setattr(Collator, "__call__", lambda self, rows: (collate(self, rows), note(rows))[0])

    def note(rows):
        SEEN.extend(row.problem for row in rows)

    def run(folder, *more):
        SEEN.clear()
        return main([command, *settings, "--output_dir", str(tmp_path / folder), *more]), list(SEEN)

    status, order = run("whole")
    bad = [question for question in order[6:] if question != "Question 0?"][:3:2]  # row 0 is tried at start-up
    rows = json.loads(data.read_text())
    data.write_text(
        json.dumps([row | {"problem": row["problem"] * (1 + 50 * (row["problem"] in bad))} for row in rows])
    )
    assert status == 0 and run("parts")[0] == 1
    message = capsys.readouterr().err
    assert "--skip_bad_rows" in message and "is saved.\nTo go on in the same output_dir, add --resume" in message
    (stopped,) = (tmp_path / "parts").glob("checkpoint-*")
    status, rest = run("parts", "--skip_bad_rows")
    assert status == 0 and "2 of 12 rows are gone" in capsys.readouterr().err
    assert order[: 2 * len(logged(stopped, "loss"))] + rest == [question for question in order if question not in bad]


def test_the_advice_for_another_adapter_works(resume, saved, tmp_path):
    with pytest.raises(CheckpointError, match=f"vlm-grpo export {saved('lora')} --output DIR.*_or_path DIR"):
        resume("lora", **{"lora:r": 4})
    assert main(["export", saved("lora"), "--output", str(tmp_path / "merged")]) == 0
    trainer = build(str(tmp_path / "merged"), tmp_path / "anew", max_steps=1, **{"lora:r": 4})
    assert trainer.train().global_step == 1 and trainer.model.peft_config["default"].r == 4
