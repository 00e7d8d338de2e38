"""What the second release wrote still opens. `make_second.py` says how the files were made."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.released.test_stored_files import questions
from tests.training.fixtures import assert_close
from vlm_grpo import VLMGRPOConfig
from vlm_grpo.cli import main
from vlm_grpo.runlog import read_events
from vlm_grpo.runlog.store import read_snapshots

FILES = Path(__file__).parent / "second"
FLAGS = json.loads((FILES / "flags.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("run", "step"), [("overlap", 4), ("stale", 2)])
def test_a_checkpoint_with_unused_and_in_flight_rollouts_resumes_to_the_same_gradients(copy, run, step):
    assert main(["train", *FLAGS[run], "--resume_from_checkpoint", "auto"]) == 0
    start = load_file(f"{run}/checkpoint-1/model.safetensors")

    def moved(file):
        """Under plain SGD, the sum of the gradients, each times its rate."""
        return {name: weight - start[name] for name, weight in load_file(file).items()}

    found, wanted = moved(f"{run}/checkpoint-{step}/model.safetensors"), moved(f"{run}_at_step_{step}.safetensors")
    assert_close([found], [wanted], 1e-3)
    assert questions(run, 3) == questions(FILES / run, 3) != []
    assert [event.step for event in read_events(run) if event.kind == "metrics"] == [1, 2, 3, 4]


def test_the_run_log_and_its_samples_open_in_a_report(copy):
    groups = [group for snapshot in read_snapshots("overlap") for group in snapshot["groups"]]
    assert groups and all(len(group["completions"]) == 3 for group in groups)
    assert main(["report", "overlap"]) == 0
    assert groups[0]["question"] in Path("overlap/report.html").read_text()


def test_the_pickled_arguments_open():
    args = torch.load(FILES / "stale/checkpoint-1/training_args.bin", weights_only=False)
    assert isinstance(args, VLMGRPOConfig) and (args.max_staleness, args.to_dict()["num_generations"]) == (3, 3)
