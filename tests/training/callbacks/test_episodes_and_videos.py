"""A real run with a tool and a video, as its terminal, its validation, its run log and wandb show it."""

import json
from contextlib import redirect_stderr
from io import StringIO

import pytest
from datasets import Dataset

from data_tools.first_color import write_video
from tests import tiny
from tests.evaluation.parrot import parrot
from tests.runlog.groups import snapshots_of
from tests.tools.scripted import zoom
from tests.training.callbacks.test_reporting import local_trackers, wandb_history  # noqa: F401
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer
from vlm_grpo.runlog import read_events

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory, local_trackers):  # noqa: F811
    """The model zooms or answers at random. Its one row has a video and an image."""
    import wandb

    folder = tmp_path_factory.mktemp("run")
    write_video(folder / "clip.mp4", [tiny.noise_image(at, (56, 56)) for at in range(4)], 2)
    row = {"problem": "<video><image>Which?", "videos": [str(folder / "clip.mp4")], "solution": "1"}
    rows = Dataset.from_list([row | {"images": [tiny.noise_image(9, (56, 56))]}])
    args = VLMGRPOConfig(
        str(folder),
        max_steps=1,
        num_generations=8,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=1,
        max_completion_length=300,
        max_tool_calling_iterations=2,
        zoom_pixels=56 * 56,
        eval_on_start=True,
        eval_strategy="no",
        eval_temperature=1.0,
        save_strategy="no",
        report_to=["wandb"],
        use_cpu=True,
        bf16=False,
    )
    model = parrot("qwen2_vl", folder, [zoom(0, 0, 500, 500), "<answer>1</answer>"])
    trainer = VLMGRPOTrainer(
        model,
        ["accuracy"],
        args,
        rows,
        {"val": [row | {"problem": row["problem"] + " Again?"} for row in rows]},
        environment_factory="zoom",
    )
    try:
        with redirect_stderr(StringIO()) as printed:
            trainer.train()
    finally:
        wandb.finish()
        wandb.teardown()
    return folder, printed.getvalue()


def test_the_summary_names_the_tools_and_describes_the_video(run):
    _, printed = run
    assert "Tools:     image_zoom_in_tool (per episode, at most 2 turns with calls, 8 images, 300 tokens)" in printed
    assert "image of 56×56, video of 4 frames of 56×56 (0.0 to 1.5 s)" in printed


def test_validation_plays_episodes_and_counts_the_calls_that_its_samples_show(run):
    folder, _ = run
    (metrics,) = (event.data for event in read_events(folder) if event.kind == "validation")
    (group,) = snapshots_of(folder)[0].groups
    results = [result for each in group.completions for turn in each.turns for result in turn.results]
    assert metrics["eval_val/tools/call_frequency"] == len(results) / 8 > 0
    assert metrics["eval_val/mean"] == sum(each.ending == "answer" for each in group.completions) / 8
    assert all(result.images[0].box == [0, 0, 0.5, 0.5] for result in results)
    assert group.clips[0].times == [0, 0.5, 1, 1.5]


def test_wandb_gets_the_frames_and_each_episode_with_its_crops(run, local_trackers):  # noqa: F811
    (folder,) = local_trackers.glob("wandb/offline-run-*")
    (path,) = (row[key] for row in wandb_history(next(folder.glob("*.wandb"))) if (key := "samples/train.path") in row)
    stored = json.loads((folder / "files" / path).read_text())
    rows = [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]
    crops = [len(row["tool_images"] or []) for row in rows]
    assert crops == [row["completion"].count("[image_zoom_in_tool] [image]") for row in rows] and any(crops)
    assert all(len(row["frames"]) == 4 for row in rows)
