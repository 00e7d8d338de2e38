"""The tutorial, followed from top to bottom with a tiny model and a shorter run."""

import csv
import re
import shlex
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.evaluation.parrot import parrot
from tests.launching import ROOT
from vlm_grpo.cli import main
from vlm_grpo.runlog import read_events

MODELS = "HuggingFaceTB/SmolVLM-256M-Instruct|Qwen/Qwen2.5-VL-3B-Instruct"


def save_spreadsheet(name, text, copies, first_seed):
    """The page's rows, each several times with a picture of its own."""
    header, *rows = csv.reader(text.splitlines())
    Path("photos").mkdir(exist_ok=True)
    for number, row in enumerate(rows := [list(row) for row in rows * copies], first_seed):
        row[0] = f"photos/shelf-{number:02}.jpg"
        tiny.noise_image(number).save(row[0])
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.mark.slow
def test_the_tutorial_ends_with_a_trained_compared_and_exported_model(tmp_path, monkeypatch, capsys):
    # A model that gives one of these at random, so that some completions of a group are right.
    model = parrot("qwen2_5_vl", tmp_path, [f"<answer>{answer}</answer>" for answer in ("3", "2", "red", "4.5")])
    page = re.sub(MODELS, str(model), (ROOT / "docs/tutorial.md").read_text())
    page = re.sub(r"--max_steps \d+", "--max_steps 2", page).replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    printed, names = {}, {}
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL):
        if language == "csv":
            save_spreadsheet("questions.csv", block, copies=20, first_seed=1)
            save_spreadsheet("new.csv", block, copies=1, first_seed=1000)
        elif language == "python":
            exec(block, names)
        else:
            assert language == "bash"
            for program, *words in map(shlex.split, block.splitlines()):
                assert program == "vlm-grpo" and main(words) == 0, words
                printed[words[0]] = "".join(capsys.readouterr())

    assert "80 for training, 20 for validation" in printed["train"] and "Did training help?" in printed["train"]
    assert names["question"].splitlines()[1] in printed["train"]  # the example asks as training did
    assert [event.step for event in read_events("runs/shelves") if event.kind == "validation"] == [0, 2]
    assert Path(printed["report"].strip()).samefile("runs/shelves/report.html")
    assert "counting" in printed["compare"] and "settings differ" not in printed["compare"]
    base, exported = tiny.load(model).state_dict(), names["model"].state_dict()
    assert base.keys() == exported.keys() and any(not torch.equal(base[name], exported[name].cpu()) for name in base)
    assert names["answer"].startswith("<answer>")
    assert "The run fits" in printed["plan"]
