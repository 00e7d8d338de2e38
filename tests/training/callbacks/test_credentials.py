"""Reports and trackers' tables get shared, so what a tool printed of the environment must not reach them."""

import json
import os
from dataclasses import replace

import pytest
from datasets import Dataset
from trl.trainer.utils import redact_secrets

from tests.evaluation.parrot import parrot
from tests.runlog.groups import make_group, with_episodes
from tests.training.callbacks.test_reporting import local_trackers  # noqa: F401
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.evaluation.metrics import MarkedGroup, RowResult
from vlm_grpo.records import ToolCall, Turn
from vlm_grpo.runlog import read_events
from vlm_grpo.runlog.samples import sample_group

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
    turn = Turn([5], None, calls=(ToolCall(keys, {"key": keys}, result=keys),), text=keys)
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
