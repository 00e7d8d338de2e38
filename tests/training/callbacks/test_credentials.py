"""Reports and trackers' tables get shared, so what a tool printed of the environment must not reach them."""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from datasets import Dataset
from transformers import TrainerState
from trl.trainer.utils import redact_secrets

from tests.evaluation.parrot import parrot
from tests.runlog.groups import make_group, with_episodes
from tests.training.callbacks.test_reporting import local_trackers  # noqa: F401
from tests.training.callbacks.test_terminal import plain_trainer
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.evaluation.metrics import MarkedGroup, RowResult
from vlm_grpo.records import ToolCall, Turn
from vlm_grpo.runlog import read_events
from vlm_grpo.runlog.samples import sample_group
from vlm_grpo.training.callbacks.reporting import ReportingCallback
from vlm_grpo.training.callbacks.stuck import GROUPS_AT_START, StuckCallback
from vlm_grpo.training.callbacks.wandb_samples import WandbSamplesCallback

KEY = "open-sesame-open-sesame"


@pytest.fixture(autouse=True)
def key_in_the_environment(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", KEY)


def printenv() -> str:
    """Shows the environment."""
    return f"MY_API_KEY={os.environ['MY_API_KEY']}"


@pytest.mark.slow
def test_a_key_that_a_tool_printed_is_in_no_log_page_or_table(tmp_path, local_trackers):  # noqa: F811
    import wandb

    def accuracy(completions, trainer_state, **_):
        if trainer_state.global_step:
            raise ValueError(f"Cannot grade {KEY}")
        return [at % 2 for at in range(len(completions))]

    call = '<tool_call>\n{"name": "printenv", "arguments": {}}\n</tool_call>'
    model, folder = parrot("qwen2_vl", tmp_path, [call, f"<answer>{KEY}</answer>"]), tmp_path / "run"
    sizes = {"max_steps": 2, "num_generations": 8, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    validation = {"eval_on_start": True, "eval_strategy": "no", "eval_temperature": 1.0}
    args = VLMGRPOConfig(str(folder), report_to=["wandb"], use_cpu=True, bf16=False, **sizes, **validation)
    rows, held_out = (Dataset.from_list([{"problem": text, "solution": "1"}]) for text in ("Which?", "And now?"))
    try:
        with pytest.raises(Exception, match="Cannot grade"):
            VLMGRPOTrainer(model, [accuracy], args, rows, held_out, tools=[printenv]).train()
    finally:
        wandb.finish()
        wandb.teardown()
    samples = list(folder.glob("run_samples/*"))
    tables = list(local_trackers.glob("wandb/offline-run-*/files/**/*.table.json"))
    shared = {path: path.read_text() for path in [folder / "run.jsonl", folder / "report.html", *samples, *tables]}
    assert [path.name for path, text in shared.items() if "sesame" in text] == []
    assert len(samples) == len(tables) == 2 and all("MY_API_KEY=<REDACTED>" in shared[it] for it in samples + tables)
    assert {"rows", "warning"} <= {event.kind for event in read_events(folder) if "<REDACTED>" in str(event.data)}


def test_no_part_of_a_key_is_left_where_a_text_is_cut():
    keys = KEY * 1001
    group = make_group([keys, f"<answer>{keys}</answer>"], problem=keys, solution=keys)
    turn = Turn([5], None, calls=(ToolCall(keys, {"key": keys, KEY: 1}, result=keys),), text=keys)
    tokens = [(letter, -1.0) for letter in KEY]
    group = replace(with_episodes(group, [turn], [turn]), disagreement=[tokens, tokens[5:9]])
    sample = sample_group(group, redact_secrets)
    assert [len(each["disputed"]) for each in sample["completions"]] == [0, 4]
    assert sample["thumbnails"] == sample_group(group)["thumbnails"]
    kept = [sample]
    for text in group.texts:  # a row keeps its answer, or else the end of its text
        row = RowResult.of(MarkedGroup.of(make_group([text], [0], problem=keys), None), redact_secrets)
        kept += [row.asked, row.outcome]
    assert "sesame" not in json.dumps(kept)


def test_no_part_of_a_key_is_left_where_it_is_read_as_the_answer(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", password := "**red-sesame**")
    group = make_group([password], [0])
    row = RowResult.of(MarkedGroup.of(group, None), redact_secrets)
    assert "sesame" not in json.dumps([sample_group(group, redact_secrets), row.outcome])


def test_the_callbacks_redact_what_they_write_and_upload(tmp_path, monkeypatch):
    uploaded = []
    wandb = SimpleNamespace(run=True, Table=dict, Image=object, log=uploaded.append)
    turn = Turn([5], None, calls=(ToolCall("printenv", {}, result=printenv()),))
    shown = {"name": "val", "groups": [with_episodes(make_group(images=[]), [turn], [turn])], "rows": 1}
    trainer = plain_trainer(tmp_path, max_steps=1)
    trainer.train()
    reporting, events = trainer.pop_callback(ReportingCallback), (trainer.args, trainer.state, trainer.control)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for callback in (reporting, WandbSamplesCallback()):
        callback.on_validation_samples(*events, **shown)
    reporting.on_failure(*events, error=ValueError(printenv()))
    files = [tmp_path / "run.jsonl", tmp_path / "report.html", *tmp_path.glob("run_samples/*")]
    texts = [str(uploaded), *(path.read_text() for path in files)]
    assert len(texts) == 4 and all("REDACTED" in text and "sesame" not in text for text in texts)


def test_a_stuck_run_quotes_no_part_of_a_key():
    errors = []
    args, state = SimpleNamespace(max_idle_rollouts=1, max_completion_length=8), TrainerState()
    stuck = StuckCallback(Ranks(), has_own_advantage=False, fail=errors.append)
    stuck.on_train_begin(args, state)
    stuck.on_rollouts(args, state, groups=[make_group([KEY * 100], [0])] * GROUPS_AT_START)
    assert "<REDACTED>" in str(errors[0]) and "sesame" not in str(errors[0])
