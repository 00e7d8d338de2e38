"""`eval` with tools. The model's turns are scripted, and the rest is real."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests import tiny
from tests.launching import flags
from tests.tools.scripted import zoom
from vlm_grpo import cli
from vlm_grpo.data import Examples
from vlm_grpo.engines.base import LocalEngine
from vlm_grpo.evaluation import Policy, ValidationSet, evaluate
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.records import Completion, Group
from vlm_grpo.runlog.writer import RunLog
from vlm_grpo.tools.zoom import Zoom

pytestmark = pytest.mark.slow

BOX = [100, 50, 200, 100]
ROWS, EASY = 12, 3  # the last rows give their answer away


class Reader(LocalEngine):
    """Makes a bad call and then a good one, and answers with the shade of the crop."""

    def __init__(self, model, family, **_):
        super().__init__()
        self.tokenizer = family.tokenizer

    def sample(self, prompts, sampling, seeds):
        turns = [[*self.tokenizer.encode(self.turn(prompt)), self.tokenizer.eos_token_id] for prompt in prompts]
        return [Group(p, [Completion.of(ids, None, False)], 0) for p, ids in zip(prompts, turns, strict=True)]

    def turn(self, prompt):
        if prompt.example.problem.isdigit():
            return f"<answer>{prompt.example.problem}</answer>"
        if prompt.past.media:
            return f"<answer>{prompt.past.media[0].image.getpixel((5, 5))[0]}</answer>"
        return zoom(500, 500, 1000, 1000) if prompt.past.turns else "<answer>1</answer>" + zoom(1)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vlm_grpo.engines.build.TransformersEngine", Reader)
    rows = []
    for row in range(ROWS):
        image = Image.new("RGB", (200, 100), "white")
        image.paste((row,) * 3, BOX)
        image.save(f"{row}.png")
        problem = "Which shade?" if row < ROWS - EASY else str(row)
        rows.append({"image": f"{row}.png", "problem": problem, "solution": str(row), "turns": "mine"})
    Path("rows.json").write_text(json.dumps(rows))
    return rows


def command(model, **changes):
    usual = {"dataset_name": "rows.json", "environment": "zoom", "zoom_pixels": 3136, "max_pixels": 3136}
    return cli.main(["eval", *flags(model_name_or_path=model, reward_funcs=["accuracy", "zoom"], **usual | changes)])


def test_the_controls_take_away_what_the_crops_show_and_every_turn_is_stored(rows, tiny_model, capsys):
    assert command(tiny_model()) == 0
    result, printed = json.loads(Path("eval/1/summary.json").read_text())["sets"]["rows"], capsys.readouterr().out
    means = [result[name]["mean"] for name in ("accuracy", "blanked", "tool_image_gain", "shuffled")]
    assert means == [1, 0.25, 0.75, 0.25] and result["frames_shuffled"] is None
    assert "The model uses the tools' images." in printed and "1.50 calls per episode, of which 50% failed" in printed

    lines = [json.loads(line) for line in Path("eval/1/completions.jsonl").read_text().splitlines()]
    controls = [None] * ROWS + ["images_shuffled"] * ROWS + ["tool_images_blanked"] * (ROWS - EASY)
    assert [line["control"] for line in lines] == controls
    bad, good, last = lines[4]["turns"]
    assert bad["calls"][0]["failed"] and "four numbers" in bad["calls"][0]["result"]
    assert [image["crop"] for image in good["calls"][0]["images"]] == [{"source": 0, "box": BOX}]
    assert (last["text"], lines[4]["ending"], lines[4]["column:turns"]) == ("<answer>4</answer>", "answer", "mine")

    assert cli.main(["score", "eval/1/completions.jsonl", "--reward", "zoom"]) == 0
    regraded = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    assert regraded == [line["rewards"]["zoom"] for line in lines] and sum(regraded) == ROWS - EASY


def test_a_turn_limit_is_pointed_out_and_compare_reads_episodes_without_their_controls(rows, tiny_model, capsys):
    assert command(tiny_model(), shuffle_images=False, max_tool_calling_iterations=1) == 0
    printed = capsys.readouterr().out
    assert "75% of the episodes were ended by max_tool_calling_iterations" in printed and "blanked" not in printed
    assert command(tiny_model(), shuffle_images=False) == 0
    assert cli.main(["compare", "eval/1", "eval/2"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"B minus A +\+0.750", printed) and "max_tool_calling_iterations (1 and None)" in printed
    assert "gold '0', A '<tool_call>" in printed


def test_a_runs_own_tools_are_used_and_a_script_s_are_asked_for(rows, tiny_model, tmp_path, capsys):
    shutil.copytree(tiny_model(), tmp_path / "run" / "checkpoint-1")
    argv = ["eval", *flags(model_name_or_path="run/checkpoint-1", dataset_name="rows.json", shuffle_images=False)]
    RunLog("run").start(0, 1, {"tool_names": ["search"]})
    assert cli.main(argv) == 1 and "Pass --tools yourself" in capsys.readouterr().err
    RunLog("run").start(0, 1, {"tool_names": ["image_zoom_in_tool"], "zoom_pixels": 3136, "max_pixels": 3136})
    assert cli.main(argv) == 0 and "The model uses the tools' images." in capsys.readouterr().out


def test_from_python_an_environments_own_reward_counts(rows, tiny_model):
    class Paid(Zoom):
        def get_reward(self):
            return 0.5

    family = family_from_pretrained(tiny_model(), max_pixels=3136)
    policy = Policy(tiny.load(tiny_model()), family, 1024, environment_factory=Paid, max_tool_images=1)
    result = evaluate(policy, ValidationSet("rows", Examples(rows), 1, 0, 1), ["accuracy"], shuffle_images=False)
    assert (result.accuracy.mean, result.blanked.mean, result.metrics["rewards/Paid"]) == (1, 0.25, 0.5)
