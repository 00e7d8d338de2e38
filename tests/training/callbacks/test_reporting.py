"""The run log, the warnings and the trackers, fed by real runs of a tiny model."""

import json
import random
import re
import struct
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image

from tests.report.conftest import browser, open_page  # noqa: F401 (fixtures)
from tests.runlog.groups import snapshots_of
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.runlog import read_events

pytestmark = pytest.mark.slow

STEPS = 12
TRACKERS = ["wandb", "tensorboard", "mlflow"]


def checksum(completion_ids, **_):
    return [sum(ids) % 7 / 4 for ids in completion_ids]


@dataclass
class Run:
    folder: Path
    printed: str
    random_state: tuple

    def logged(self, key):
        return [(event.step, event.data[key]) for event in read_events(self.folder) if key in event.data]

    def metric_names(self):
        events = [event for event in read_events(self.folder) if event.kind in ("metrics", "validation")]
        return {key for event in events for key, value in event.data.items() if value is not None}


def train(model, folder, checkpoint=None, **flags):
    red = Image.new("RGB", (56, 56), "red")
    rows = Dataset.from_list([{"problem": f"Is it {n}?\x1b[2J", "solution": str(n), "image": red} for n in range(4)])
    args = VLMGRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        num_generations=2,
        per_device_train_batch_size=4,
        max_completion_length=3,
        logging_steps=1,
        save_steps=11,
        eval_strategy="steps",
        eval_steps=6,
        eval_on_start=False,
        eval_temperature=1.0,
        load_best_model_at_end=False,
        eval_samples_to_log=3,
        run_name="tiny",  # or MLflow draws a name from Python's random state
        hub_token="s3cret",
        **flags,
    )
    held_out = rows.map(lambda row: {"problem": row["problem"] + " Again?"})
    trainer = VLMGRPOTrainer(model, [checksum], args=args, train_dataset=rows, eval_dataset={"val": held_out})
    trainer.run_flags = {"dataset_name": ["rows.jsonl"]}
    with redirect_stderr(StringIO()) as printed:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    return Run(folder, printed.getvalue(), (random.random(), np.random.rand(), torch.rand(1).item()))


@pytest.fixture(scope="module")
def local_trackers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    environment = {
        **dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(folder)),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        "WANDB_SILENT": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield folder


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory, local_trackers):
    import wandb

    try:
        return train(tiny_model(), tmp_path_factory.mktemp("run"), report_to=TRACKERS)
    finally:
        wandb.finish()
        wandb.teardown()


def wandb_history(path):
    """The rows in an offline run's file, which is a LevelDB log of protobuf records after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(content):
        if (room := -at % 32768) < 7:
            at += room
        _, length, part = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if part in (1, 4):  # a whole record, or the last piece of one
            items, pieces = Record.FromString(pieces).history.item, b""
            rows.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return rows


def prefixed(names):
    return {f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}" for name in names}


def test_the_log_has_each_step_once_with_the_groups_that_it_trained_on(run):
    snapshots = snapshots_of(run.folder)
    sampled = [
        (each.step, pytest.approx(fmean(completion.total for group in each.groups for completion in group.completions)))
        for each in snapshots
        if each.validation_set is None
    ]
    assert run.logged("reward") == sampled and len(sampled) == STEPS
    assert [step for step, _ in run.logged("eval_val/mean")] == [6, 12]
    assert [each.step for each in snapshots if each.validation_set == "val"] == [6, 12]


def test_the_run_writes_a_page_with_its_flags_timings_and_warning_but_not_its_token(run, open_page):  # noqa: F811
    page = open_page(run.folder / "report.html")
    (printed,) = re.findall("Warning at step 10: (.*)", run.printed)
    assert "were cut off" in printed and page.locator(".warning").all_inner_texts() == [f"Step 10: {printed}"]
    assert page.locator(".healthy").count() == 0 and page.inner_text(".state") == "Finished"
    labels = page.locator(".figures dt").all_inner_texts()
    assert {"Training accuracy", "Validation accuracy: val"} <= set(labels)
    assert page.inner_text(".meaning code") == "checksum"
    assert "2 of 2 rows per training rollout; 3 of 4 rows of the validation set" in page.inner_text("#sample")
    page.locator(".follow").first.click()
    assert [text.split(":")[0] for text in page.locator(".moment h4").all_inner_texts()] == ["Step 6", "Step 12"]
    assert all(part in page.content() for part in ("rows.jsonl", "max_completion_length", "Generating"))
    assert "s3cret" not in page.content()


def test_the_run_begins_with_a_summary_and_the_first_prompt_as_the_model_sees_it(run):
    summary = run.printed[run.printed.index("Rows:") : run.printed.index("step 1/12")].splitlines()
    assert summary[:3] == [
        "Rows:      4 for training, 4 for validation (val)",
        "Batch:     2 prompts × 2 completions per rollout, 4 completions per step, on 1 rank",
        "Steps:     12 (about 6 × the training rows)",
    ]
    assert re.fullmatch(r"Trainable: ([\d,]+) of \1 parameters \(100%\)", summary[3])
    assert summary.pop(4).startswith("Defaults:  learning_rate=2e-05, lr_scheduler_type=constant")
    assert summary[4] == "Rewards:   checksum (accuracy is measured by checksum)"
    assert re.fullmatch(r"Prompt:    Row 0: \d+ tokens, image of 56×56", summary[5]) and summary[-1] == "Answer:    0"
    assert r"<|image_pad|>×4<|vision_end|>Is it 0?\x1b[2J" in "".join(summary) and "\x1b" not in run.printed


def test_the_terminal_gets_the_reward_each_validation_and_one_warning(run):
    assert f"step 12/12, 00:00 left, reward {run.logged('reward')[-1][1]:.3f}, accuracy " in run.printed
    assert f"validation at step 6: val {run.logged('eval_val/mean')[0][1]:.3f}\n" in run.printed
    assert run.printed.count("were cut off") == 1


def test_a_resume_into_a_new_folder_repeats_no_step_and_no_warning(run, tiny_model, tmp_path):
    resumed = train(tiny_model(), tmp_path, checkpoint=run.folder / "checkpoint-11")
    assert resumed.logged("reward") == run.logged("reward")
    assert resumed.logged("code") == run.logged("code") == [(10, "cut_off")]
    assert "Warning" not in resumed.printed
    assert snapshots_of(tmp_path) == snapshots_of(run.folder)


def test_trackers_are_off_by_default_and_draw_no_random_numbers(run, tiny_model, tmp_path, local_trackers):
    before = set(local_trackers.rglob("*"))
    assert train(tiny_model(), tmp_path).random_state == run.random_state
    assert set(local_trackers.rglob("*")) == before and not list(tmp_path.rglob("*tfevents*"))


def test_wandb_gets_every_metric(run, local_trackers):
    rows = wandb_history(next(local_trackers.glob("wandb/offline-run-*/*.wandb")))
    assert prefixed(run.metric_names()) <= {key for row in rows for key in row}
    rewards = [(row["train/global_step"], row["train/reward"]) for row in rows if "train/reward" in row]
    assert rewards == run.logged("reward")


@pytest.mark.parametrize(("table", "validation_set"), [("train", None), ("eval_val", "val")])
def test_wandb_gets_completions_with_their_images(run, local_trackers, table, validation_set):
    (folder,) = local_trackers.glob("wandb/offline-run-*")
    history = wandb_history(next(folder.glob("*.wandb")))
    path = [row[key] for row in history if (key := f"samples/{table}.path") in row][-1]
    stored = json.loads((folder / "files" / path).read_text())
    rows = [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]
    groups = [each for each in snapshots_of(run.folder) if each.validation_set == validation_set][-1].groups
    assert [(row["question"], row["completion"], row["rewards/checksum"]) for row in rows] == [
        (group.question, each.text, each.total) for group in groups for each in group.completions
    ]
    pictures = [
        Image.open(path) for path in local_trackers.glob("artifacts/staging/*") if path.read_bytes()[:2] == b"\xff\xd8"
    ]
    assert all(len(row["images"]) == 1 for row in rows) and pictures
    assert all(picture.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4) for picture in pictures)


def test_tensorboard_gets_every_metric(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = run.folder.glob("runs/*")
    board = EventAccumulator(str(folder)).Reload()
    assert prefixed(run.metric_names()) <= set(board.Tags()["scalars"])
    assert [(each.step, pytest.approx(each.value)) for each in board.Scalars("train/reward")] == run.logged("reward")


def test_mlflow_gets_every_metric(run, local_trackers):
    import mlflow

    mlflow.flush_async_logging()
    client = mlflow.MlflowClient()
    (stored,) = client.search_runs(["0"])
    assert {name.replace("@", "_") for name in run.metric_names()} <= stored.data.metrics.keys()
    history = client.get_metric_history(stored.info.run_id, "reward")
    assert sorted((each.step, each.value) for each in history) == run.logged("reward")
