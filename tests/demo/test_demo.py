import json
from pathlib import Path

import pytest

from vlm_grpo.checkpoints.lock import held
from vlm_grpo.cli import main
from vlm_grpo.demo.folder import DATA, OUTPUTS, make_room
from vlm_grpo.demo.run import Result
from vlm_grpo.errors import CheckpointError, ConfigError
from vlm_grpo.evaluation.intervals import estimate
from vlm_grpo.runlog import read_events


def demo(model, folder, *flags):
    sizes = ["--max_steps", "2", "--held_out_size", "8"]
    return main(["demo", "--model_name_or_path", model, "--output_dir", str(folder), *sizes, *flags])


def result(*percents):
    return Result(*(estimate([1.0] * right + [0.0] * (100 - right)) for right in percents))


@pytest.mark.slow
def test_the_demo_trains_prints_its_figures_and_keeps_the_earlier_run(tiny_model, tmp_path, capsys):
    assert demo(tiny_model("smolvlm"), tmp_path) == 0
    printed, first = capsys.readouterr().out, (tmp_path / "demo.json").read_text()
    figures = json.loads(first)
    assert (figures["version"], figures["majority"]) == (1, 0.25)
    assert all(f"{figures[name]:.1%}" in printed for name in ("before", "after", "majority", "shuffled"))
    assert "does not show that it reads the pictures" in printed  # a random model has learnt nothing
    assert Path(printed.splitlines()[-1]).samefile(tmp_path / "report.html")
    assert {event.step for event in read_events(tmp_path) if "reward" in event.data} == {1, 2}
    assert {path.name for path in tmp_path.iterdir()} == {*OUTPUTS, ".lock"}

    assert demo(tiny_model("qwen2_vl"), tmp_path, "--seed", "1") == 0
    assert json.loads((tmp_path / "demo.json").read_text())["seed"] == 1
    assert (tmp_path / "earlier-1" / "demo.json").read_text() == first
    picture = Path(DATA, "images", "validation-00000.png")
    assert (tmp_path / picture).read_bytes() != (tmp_path / "earlier-1" / picture).read_bytes()


def test_a_text_only_model_is_refused_before_anything_is_written(tiny_model, tmp_path, capsys):
    assert demo(tiny_model("text"), tmp_path / "out") == 1
    assert "takes no images" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", [("--max_steps", "0"), ("--held_out_size", "1"), ("--seed", "-1")])
def test_impossible_numbers_are_refused(tmp_path, capsys, flag):
    assert demo("unused", tmp_path, *flag) == 1
    assert f"{flag[0][2:]}={flag[1]} cannot work" in capsys.readouterr().err


def test_interrupted_demos_move_aside_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert [make_room(tmp_path) for _ in range(3)] == [None, tmp_path / "earlier-1", tmp_path / "earlier-2"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_demo_that_is_still_training_is_not_moved_aside(tmp_path):
    make_room(tmp_path)
    with held(tmp_path), pytest.raises(CheckpointError, match="Another job"):
        make_room(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {DATA, ".lock"}


def test_outputs_that_no_demo_wrote_are_left_alone(tmp_path):
    (tmp_path / "run.jsonl").write_text("a real run")
    with pytest.raises(ConfigError, match="no demo wrote it"):
        make_room(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run.jsonl"]


def test_each_figure_is_stored_and_printed_under_its_own_name(tmp_path):
    figures = result(10, 80, 25, 30)
    figures.write(tmp_path / "demo.json")
    stored = json.loads((tmp_path / "demo.json").read_text())
    assert [stored[name] for name in ("before", "after", "majority", "shuffled")] == [0.1, 0.8, 0.25, 0.3]
    expected = [("before", "10.0%"), ("after", "80.0%"), ("most common", "25.0%"), ("shuffled", "30.0%")]
    for line, (word, figure) in zip(figures.table().splitlines(), expected, strict=True):
        assert word in line and figure in line


@pytest.mark.parametrize(
    ("percents", "claim"),
    [
        ((10, 80, 25, 25), "gained 70 points"),
        ((3, 25, 25, 10), "not clearly above"),
        ((10, 80, 25, 75), "not clearly above"),
        ((75, 80, 25, 25), "does not show clearly that training helped"),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_show(percents, claim):
    assert claim in result(*percents).verdict()
