import copy
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import TrainerCallback

from tests import tiny
from tests.toy_rewards import varied
from tests.training.fixtures import GROUP, fixed_rollouts, held_out_rows, history, make_trainer, stock_rows
from vlm_grpo import VLMGRPOTrainer
from vlm_grpo.checkpoints.folders import MANIFEST, find_checkpoint
from vlm_grpo.errors import CheckpointError, ConfigError, RewardError, TrainingError
from vlm_grpo.families.pretrained import load_model
from vlm_grpo.runlog import read_events

pytestmark = pytest.mark.slow

SAMPLED = {"rollout_func": None}
RUN = {
    "max_steps": 6,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "beta": 0.1,
    "shuffle_dataset": True,
    "per_device_train_batch_size": GROUP,
}


class Terminate(TrainerCallback):
    def __init__(self, number=signal.SIGTERM):
        self.number = number

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            os.kill(os.getpid(), self.number)


def noisy(completion_ids, **_):
    return [sum(ids) % 7 + torch.rand(()).item() for ids in completion_ids]


def clustered():
    columns = {
        "cluster_id": [0, 0, 1, 1],
        "rank_in_cluster": [0, 1, 0, 1],
        "cluster_size": [2] * 4,
        "sample_id": [0, 1, 2, 3],
    }
    rows = stock_rows()
    for name, values in columns.items():
        rows = rows.add_column(name, values)
    return rows


CASES = {
    "in the middle of a rollout": lambda: {"steps_per_generation": 2, "num_iterations": 2},
    "a frozen tower": lambda: {"steps_per_generation": 2, "freeze_vision_tower": True},
    "a moving reference": lambda: {"sync_ref_model": True, "ref_model_sync_steps": 2},
    "the curriculum": lambda: {"rows": clustered(), "curriculum": True, "dynamic_sampling_rounds": 1},
    "a stream": lambda: {"rows": stock_rows().to_iterable_dataset(), "gradient_accumulation_steps": 2},
    "lora with dropout": lambda: {"peft_config": LoraConfig(r=4, target_modules=["q_proj", "qkv"], lora_dropout=0.1)},
}


@pytest.mark.parametrize("case", CASES)
def test_sigterm_saves_and_the_resumed_run_equals_an_uninterrupted_one(tiny_model, tmp_path, case):
    def trainer(name, callbacks=None, **more):
        flags = CASES[case]()
        keywords = {"rollout_func": None, "callbacks": callbacks, "peft_config": flags.pop("peft_config", None)}
        return make_trainer(tiny_model(), tmp_path / name, reward=noisy, keywords=keywords, **RUN | flags | more)

    whole = trainer("whole")
    whole.train()
    stopped = trainer("parts", [Terminate()])
    stopped.train()
    assert stopped.stopping.terminated and stopped.state.global_step == 3
    resumed = trainer("parts", resume_from_checkpoint="auto")
    resumed.train()
    assert resumed.checkpoints.resumed_from.name == "checkpoint-3"
    for (name, found), wanted in zip(resumed.model.named_parameters(), whole.model.parameters(), strict=True):
        assert torch.equal(found, wanted), name
    for key in ("reward", "kl", "learning_rate", "rollout/logp_gap", "num_tokens"):
        assert history(resumed, key) == history(whole, key)
    assert [event.step for event in read_events(tmp_path / "parts") if event.kind == "metrics"] == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def run(tiny_model, tmp_path):
    def train(**flags):
        trainer = make_trainer(
            tiny_model("text"), tmp_path, **{"max_steps": 2, "save_strategy": "steps", "save_steps": 1} | flags
        )
        trainer.train()
        return trainer

    return train


def test_resuming_a_finished_run_takes_no_further_step(run):
    flags = {"per_device_train_batch_size": GROUP, "resume_from_checkpoint": "auto"}  # so it ends inside an epoch
    first, again = run(**flags), run(**flags)
    assert again.state.global_step == 2 and torch.equal(first.model.lm_head.weight, again.model.lm_head.weight)


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_the_checkpoint_at_sigterm_is_kept_beside_the_best_one(run, tmp_path, strategy):
    keywords = {"callbacks": [Terminate()], "eval_dataset": held_out_rows(False)}
    run(max_steps=9, save_total_limit=1, save_strategy=strategy, eval_strategy="steps", eval_steps=1, keywords=keywords)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]


def test_overwriting_removes_the_old_model_but_never_the_one_that_the_run_starts_from(run, tmp_path):
    run(keywords={"peft_config": LoraConfig(r=2)}).save_model()
    run(overwrite_output_dir=True)
    assert not list(tmp_path.glob("adapter_*"))
    with pytest.raises(CheckpointError, match="would delete the model that this run starts from"):
        make_trainer(str(tmp_path / "checkpoint-2"), tmp_path, overwrite_output_dir=True).train()
    assert (tmp_path / "checkpoint-2" / "model.safetensors").exists()


def test_a_resume_takes_a_changed_learning_rate(run):
    run()
    resumed = run(resume_from_checkpoint="auto", max_steps=4, learning_rate=0.01)
    assert history(resumed, "learning_rate") == pytest.approx([0.05, 0.05, 0.01, 0.01])
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)


def test_a_reward_that_raises_costs_no_step(tiny_model, tmp_path):
    def fragile(completion_ids, trainer_state, **_):
        return [sum(ids) % 7 / (2 - trainer_state.global_step) for ids in completion_ids]

    def train(name, reward, **flags):
        trainer = make_trainer(tiny_model("text"), tmp_path / name, reward=reward, keywords=SAMPLED, **RUN | flags)
        trainer.train()
        return history(trainer, "completions/mean_length"), history(trainer, "num_tokens"), history(trainer, "kl")

    def mended(completion_ids, trainer_state, **_):
        return [sum(ids) % 7 / (2 - trainer_state.global_step or 1) for ids in completion_ids]

    with pytest.raises(RewardError, match="ZeroDivisionError"):
        train("parts", fragile)
    assert (tmp_path / "parts" / "checkpoint-2").exists()
    assert train("parts", mended, resume_from_checkpoint="auto") == train("whole", mended)


def test_a_new_run_replaces_an_old_one_only_when_asked(run, tmp_path):
    run()
    with pytest.raises(CheckpointError, match="already holds a run.*--overwrite_output_dir"):
        run()
    assert (tmp_path / "checkpoint-2").exists()
    run(overwrite_output_dir=True, max_steps=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_auto_names_a_damaged_checkpoint_that_it_passes_over_and_never_deletes_one(run, tmp_path, capsys):
    assert find_checkpoint("auto", tmp_path, False) is None
    run()
    os.truncate(tmp_path / "checkpoint-2" / "model.safetensors", 100)
    with pytest.raises(CheckpointError, match="not whole: model.safetensors"):
        find_checkpoint(tmp_path / "checkpoint-2", tmp_path, False)
    assert run(resume_from_checkpoint="auto").checkpoints.resumed_from.name == "checkpoint-1"
    assert f"Passed over: {tmp_path}/checkpoint-2 is not whole: model.safetensors" in capsys.readouterr().err
    assert find_checkpoint("auto", tmp_path, False) == tmp_path / "checkpoint-2"

    state = tmp_path / "checkpoint-1" / "trainer_state.json"
    state.write_bytes(bytes(state.stat().st_size))  # as a power cut leaves it
    (tmp_path / "checkpoint-2" / MANIFEST).write_text("{}")
    with pytest.raises(CheckpointError, match="(?s)nothing was deleted.*2 is not whole.*trainer_state.json"):
        run(resume_from_checkpoint="auto", overwrite_output_dir=True)
    assert len(list(tmp_path.glob("checkpoint-*/optimizer.pt"))) == 2


def test_rotation_keeps_the_best_of_a_moved_folder_and_a_users_own_folder(tiny_model, tmp_path, monkeypatch):
    def train(folder, steps):
        keywords = {"eval_dataset": held_out_rows(False)}  # fixed rollouts, so the first result stays the best
        flags = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
        flags |= {"max_steps": steps, "save_total_limit": 2, "resume_from_checkpoint": "auto"}
        make_trainer(tiny_model("text"), folder, keywords=keywords, **flags).train()
        return sorted(path.name.removeprefix("checkpoint-") for path in Path(folder).glob("checkpoint-*"))

    monkeypatch.chdir(tmp_path)
    assert train("run", 2) == ["1", "2"]
    shutil.copytree("run/checkpoint-2", "run/checkpoint-2-keep")
    assert train(tmp_path / "run", 3) == ["1", "2-keep", "3"]
    os.rename("run", "moved")
    assert train("moved", 4) == ["1", "2-keep", "4"]


def test_a_second_job_is_kept_out_of_the_folder(run, tmp_path):
    class Intrude(TrainerCallback):
        def on_save(self, args, state, control, **_):
            with pytest.raises(CheckpointError, match="Another job is writing to"):
                run(overwrite_output_dir=True)
            refusals.append(state.global_step)

    refusals = []
    run(max_steps=1, keywords={"callbacks": [Intrude()]})
    assert refusals == [1] and run(resume_from_checkpoint="auto").checkpoints.resumed_from.name == "checkpoint-1"


def test_ctrl_c_saves_what_a_resume_needs_and_then_ends_the_script(run, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt) as stop:
        run(max_steps=4, save_steps=99, save_only_model=True, keywords={"callbacks": [Terminate(signal.SIGINT)]})
    assert isinstance(stop.value, SystemExit) and stop.value.code == 130 and signal.getsignal(signal.SIGINT) is handler
    assert find_checkpoint("auto", tmp_path, False).name == "checkpoint-3"


def test_a_trained_adapter_with_a_reference_resumes_with_what_it_learnt(tiny_model, tmp_path):
    def train(name, adapter=tmp_path / "adapter", **flags):
        model = tiny.load(tiny_model("text"))
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model
        args = make_trainer(
            tiny_model("text"), tmp_path / name, save_strategy="steps", save_steps=2, **RUN | flags
        ).args
        options = {"rollout_func": fixed_rollouts, "peft_config": None if adapter else lora}
        trainer = VLMGRPOTrainer(model, varied, args, stock_rows(False), **options)
        trainer.train()
        return trainer

    lora = LoraConfig(r=2, init_lora_weights=False)
    get_peft_model(tiny.load(tiny_model("text")), copy.copy(lora)).save_pretrained(tmp_path / "adapter")
    whole = train("whole", max_steps=3)
    resumed = train("parts", max_steps=3, resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-2"))
    assert history(resumed, "kl") == history(whole, "kl") and history(whole, "kl")[-1] > 0
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))
    with pytest.raises(CheckpointError, match="the reference model has other weights"):  # it would be the base model
        train("parts", adapter=None, resume_from_checkpoint="auto")


def test_the_weights_are_as_readable_as_the_other_files_and_the_card_names_the_model(tiny_model, tmp_path):
    tmp_path = tmp_path / "run"  # pytest's own folder is private
    make_trainer(tiny_model("text"), tmp_path, save_strategy="steps").train()
    weights, config = (tmp_path / "checkpoint-1" / name for name in ("model.safetensors", "config.json"))
    assert weights.stat().st_mode == config.stat().st_mode
    card = (tmp_path / "README.md").read_text()
    assert "None" not in card.split("---")[2] and f"AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})" in card


def test_a_checkpoint_that_cannot_be_resumed_says_why(run, tiny_model, tmp_path):
    with pytest.raises(CheckpointError, match="only a model.*--model_name_or_path"):
        run(resume_from_checkpoint=tiny_model("text"))
    run(save_only_model=True)
    with pytest.raises(CheckpointError, match="no optimiser state"):
        run(resume_from_checkpoint="auto")
    run(overwrite_output_dir=True)
    with pytest.raises(CheckpointError, match="num_generations was 3, and is 4"):
        run(resume_from_checkpoint="auto", num_generations=4)
    manifest = tmp_path / "checkpoint-2" / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(CheckpointError, match="Upgrade vlm-grpo"):
        run(resume_from_checkpoint="auto")


@pytest.mark.parametrize("name", ["optimizer.pt", "trainer_state.json", "progress_0.pt"])
def test_a_full_disk_at_a_save_costs_no_earlier_checkpoint(run, tmp_path, name):
    class FillDisk(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                (tmp_path / ".saving" / "checkpoint-2").mkdir(parents=True)
                (tmp_path / ".saving" / "checkpoint-2" / name).symlink_to("/dev/full")  # every write gives ENOSPC

    with pytest.raises(CheckpointError, match="Could not write .*checkpoint-2.*Earlier checkpoints are intact"):
        run(keywords={"callbacks": [FillDisk()]}, save_total_limit=1)
    assert find_checkpoint("auto", tmp_path, False) == tmp_path / "checkpoint-1" and not (tmp_path / ".saving").exists()
    tiny.load(tmp_path / "checkpoint-1")


def test_an_error_in_a_further_round_of_dynamic_sampling_loses_no_row(tiny_model, tmp_path):
    def picky(completion_ids, row, **_):
        if 3 in row and broken:
            raise ValueError("row 3")
        seen.extend(dict.fromkeys(row))
        return [at * (row[0] != 1 and row[0] != 2) for at in range(len(row))]

    def train(name):
        flags = RUN | {"max_steps": 3, "shuffle_dataset": False, "dynamic_sampling_rounds": 3}
        seen.clear()
        trainer = make_trainer(tiny_model("text"), tmp_path / name, reward=picky, keywords=SAMPLED, **flags)
        trainer.train("auto")
        return list(seen), list(trainer.model.parameters())

    broken, seen = False, []
    order, weights = train("whole")
    broken = True
    with pytest.raises(RewardError):
        train("parts")
    broken = False
    rest, resumed = train("parts")
    assert (order, rest) == ([0, 1, 2, 3, 0], [1, 2, 3, 0]) and all(map(torch.equal, weights, resumed))


def test_a_curriculum_that_leaves_every_group_out_says_so(tiny_model, tmp_path, caplog):
    def partial_credit(completion_ids, **_):
        return [at % 2 * 0.9 for at in range(len(completion_ids))]

    flags = {"rows": clustered(), "curriculum": True, "max_steps": 13, "max_idle_rollouts": 2, "learning_rate": 0}
    with pytest.raises(TrainingError, match="never right.*--right_threshold"):
        make_trainer(tiny_model(), tmp_path / "none", reward=partial_credit, **flags).train()
    make_trainer(tiny_model(), tmp_path / "half", reward=partial_credit, right_threshold=0.5, **flags).train()


def test_the_old_final_model_of_an_extended_run_is_refused(run, tmp_path):
    run().save_model()
    load_model(str(tmp_path), "auto")
    extended = run(max_steps=3, resume_from_checkpoint="auto")
    with pytest.raises(ConfigError, match="before its run was extended"):
        load_model(str(tmp_path), "auto")
    extended.save_model()
    load_model(str(tmp_path), "auto")


def test_a_resume_from_an_early_checkpoint_never_replaces_later_ones_unasked(run, tmp_path):
    run(max_steps=3)
    with pytest.raises(CheckpointError, match="would replace later checkpoints.*checkpoint-2, checkpoint-3.*new --out"):
        run(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    run(resume_from_checkpoint=str(tmp_path / "checkpoint-1"), overwrite_output_dir=True)
    assert find_checkpoint("auto", tmp_path, False) == tmp_path / "checkpoint-2"


def test_a_full_disk_at_the_final_save_leaves_the_earlier_model_whole(run, tmp_path):
    trainer = run()
    trainer.save_model()
    before = (tmp_path / "model.safetensors").read_bytes()
    trainer.model.lm_head.weight.data += 1
    (tmp_path / ".saving" / "model").mkdir(parents=True)
    (tmp_path / ".saving" / "model" / "tokenizer_config.json").symlink_to("/dev/full")
    with pytest.raises(CheckpointError, match="Could not write the model.*refused a write"):
        trainer.save_model()
    assert (tmp_path / "model.safetensors").read_bytes() == before and not (tmp_path / ".saving").exists()


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_log", "on_rollouts"])
def test_any_error_from_a_callback_saves_first_and_the_resume_is_exact(tiny_model, tmp_path, event):
    def fail(self, args, state, control, **_):
        if state.global_step == 2:
            raise ConnectionError("no network")

    def train(name, callbacks=None):
        keywords, flags = SAMPLED | {"callbacks": callbacks}, RUN | {"resume_from_checkpoint": "auto", "save_steps": 99}
        trainer = make_trainer(tiny_model("text"), tmp_path / name, keywords=keywords, **flags | {"num_iterations": 1})
        trainer.train()
        return trainer.model.parameters()

    with pytest.raises(ConnectionError, match=r"Step \d is saved"):
        train("parts", [type("Failing", (TrainerCallback,), {event: fail})()])
    assert all(map(torch.equal, train("parts"), train("whole")))


def test_sighup_saves_as_sigterm_does(run, tmp_path):
    class HangUp(TrainerCallback):
        def on_step_begin(self, *_, **__):
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        assert run(keywords={"callbacks": [HangUp()]}, save_steps=99).stopping.signal == signal.SIGHUP
    finally:
        signal.signal(signal.SIGHUP, before)
    assert find_checkpoint("auto", tmp_path, False) == tmp_path / "checkpoint-1"
