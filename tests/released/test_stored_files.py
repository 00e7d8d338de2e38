"""What the first release wrote still opens. `make.py` says how the files were made."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.runlog.groups import snapshots_of
from tests.training.fixtures import assert_close
from vlm_grpo import VLMGRPOConfig
from vlm_grpo.cli import main
from vlm_grpo.data import Examples, load_rows
from vlm_grpo.runlog import read_events
from vlm_grpo.sampling.curriculum import CurriculumSettings, FrontierCurriculum

FILES = Path(__file__).parent / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text())


def resume(*flags):
    return main(["train", *EXPECTED["flags"], "--resume_from_checkpoint", "auto", *flags])


def first_moments(step):
    state = torch.load(f"run/checkpoint-{step}/optimizer.pt", weights_only=True)["state"]
    return [moments["exp_avg"] for _, moments in sorted(state.items())]


def questions(folder, step):
    return [group.question for snapshot in snapshots_of(folder) if snapshot.step == step for group in snapshot.groups]


@pytest.mark.slow
def test_a_checkpoint_with_unused_rollouts_resumes_to_the_same_gradient_and_rows(copy):
    assert resume() == 0
    # Adam's first moment is 0.9 of the last one and 0.1 of the gradient. The optimiser lists weights in its own order.
    found = [(after - 0.9 * before) / 0.1 for before, after in zip(first_moments(1), first_moments(2), strict=True)]
    wanted = load_file("gradient_of_step_2.safetensors")
    nearest = {
        name: min((each for each in found if each.shape == gradient.shape), key=lambda each: (each - gradient).norm())
        for name, gradient in wanted.items()
    }
    assert len(found) == len(wanted)
    assert_close([nearest], [wanted], tolerance=1e-3)
    assert questions("run", 3) == questions(FILES / "run", 3) != []
    assert [event.step for event in read_events("run") if event.kind == "metrics"] == [1, 2, 3, 4]


def test_the_run_log_and_its_samples_open_in_a_report(copy):
    events = read_events("run")
    assert [event.kind for event in events] == ["start", *["metrics"] * 4, "end"]
    assert events[0].data["config"]["beta"] == 0.1 and events[1].data["reward"] == pytest.approx(0.583, abs=1e-3)
    groups = [group for snapshot in snapshots_of("run") for group in snapshot.groups]
    assert [len(group.completions) for group in groups] == [3] * 4
    assert main(["report", "run"]) == 0
    assert groups[0].question in Path("run/report.html").read_text()


def test_the_pickled_arguments_open():
    args = torch.load(FILES / "run/checkpoint-1/training_args.bin", weights_only=False)
    assert isinstance(args, VLMGRPOConfig) and (args.beta, args.to_dict()["num_generations"]) == (0.1, 3)


def test_the_parquet_file_opens():
    examples = list(Examples(load_rows(FILES / "rows.parquet")))
    assert [(each.problem, each.solution) for each in examples] == [(f"Question {row}?", "B") for row in range(8)]
    assert all(each.images[0].size == (8, 8) and each.columns["choices"] == ["red", "blue"] for each in examples)


def test_the_curriculum_goes_on_from_its_state():
    curriculum = FrontierCurriculum([range(0, 40), range(40, 60)], 0, CurriculumSettings())
    curriculum.load_state_dict(EXPECTED["curriculum_state"])
    assert curriculum.draw(16) == EXPECTED["next_draw"]


@pytest.mark.slow
def test_a_checkpoint_is_compared_as_far_as_it_allows_and_keeps_its_prompt_in_every_resume(copy, capsys):
    assert resume("--seed", "7") == 1 and "seed was 42, and is 7" in capsys.readouterr().err
    Path("run/run.jsonl").unlink()  # the trainer's own flags are also in the checkpoint
    assert resume("--optim", "sgd") == 1 and 'and is "sgd"' in capsys.readouterr().err
    assert resume("--max_steps", "2") == 0
    account = capsys.readouterr().err
    assert "Could not be checked: the weights of the starting and the reference model, the content" in account
    assert resume("--max_steps", "3") == 0 and "show_options stays false" in capsys.readouterr().err
    assert questions("run", 3) == questions(FILES / "run", 3)
    unused = torch.load("run/checkpoint-3/progress_0.pt", weights_only=True)["updates"][0]["groups"]
    assert unused and all("Question" in group["text"] and "blue" not in group["text"] for group in unused)


@pytest.mark.slow
def test_skip_bad_rows_can_be_turned_on_for_a_checkpoint_with_no_digests(copy, capsys):
    first, second = questions("run", 3)
    table = pq.read_table("rows.parquet")
    rows = table.to_pylist()
    next(row for row in rows if row["problem"] in first)["images"][0]["bytes"] = b"damaged"
    pq.write_table(pa.Table.from_pylist(rows).cast(table.schema), "rows.parquet")
    assert resume("--skip_bad_rows", "--max_steps", "3") == 0 and "1 of 8 rows are gone" in capsys.readouterr().err
    assert questions("run", 3)[0] == second
