"""`eval` asks and grades as the run did, and as a recipe's tasks say."""

import json
import shutil
from pathlib import Path

import pytest

from tests.evaluation.parrot import parrot
from tests.evaluation.test_command import completions, summary
from tests.launching import flags, write_rows
from vlm_grpo import Task, VLMGRPOConfig, VLMGRPOTrainer, cli
from vlm_grpo.data import PromptStyle, load_rows
from vlm_grpo.runlog.writer import RunLog

pytestmark = pytest.mark.slow

SECOND_RELEASE = Path(__file__).parents[1] / "report" / "version_2"
REWARD = "import pathlib\npathlib.Path('ran').touch()\ndef own(completions, **_): return [1.0] * len(completions)"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path, repeats=1)
    return parrot("qwen2_vl", tmp_path, ["<answer>1</answer>"])


def evaluate(model, **given):
    usual = {"model_name_or_path": model, "output_dir": "out", "overwrite_output_dir": True, "shuffle_images": False}
    return cli.main(["eval", *flags(**usual, **({} if "config" in given else {"dataset_name": "train.json"}) | given)])


def used(*names, of="train"):
    return [(summary("out")["flags"] | summary("out")["sets"][of]["flags"])[name] for name in names]


def test_a_runs_flags_are_the_defaults_and_given_ones_win(model):
    names = ("question_template", "max_pixels", "max_completion_length", "reward_funcs", "accuracy_reward")
    shutil.copy(SECOND_RELEASE / "run.jsonl", model)
    assert evaluate(model) == 0 and used(*names) == ["{question} Be brief.", 784, 6, ["count", "format"], "count"]
    Path("recipe.yaml").write_text("max_pixels: 3136\nquestion_template: null\neval_dataset_name: train.json")
    assert evaluate(model, config="recipe.yaml", reward_funcs="math") == 0
    assert used(*names) == [None, 3136, 6, ["math"], "math"]
    assert evaluate(model, like_run="none") == 0 and used("max_completion_length") == [1024]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"reward_funcs": ["own.py:own"]}, "Pass --reward_funcs yourself"),
        ({"tasks": [{"name": "train", "reward_funcs": ["own.py:own"]}]}, "Pass --reward_funcs yourself"),
        ({"tools": ["own.py:own"]}, "Pass --tools yourself"),
        ({"environment": ["a=own:own"]}, "Pass --environment yourself"),
        ({"reward_funcs": ["judge"], "judge_url": "not-used", "judge_api_key_env": "KEY"}, "--judge_url"),
    ],
)
def test_a_models_folder_names_no_code_to_run_and_no_server_to_call(model, capsys, config, message):
    Path("own.py").write_text(REWARD)
    RunLog(model).start(0, 1, config)
    assert evaluate(model) == 1 and message in (printed := capsys.readouterr().err)
    assert not Path("ran").exists() and "not-used" not in printed


@pytest.mark.parametrize(
    ("config", "refused"),
    [
        ({"reward_funcs": ["count", "own.py:own"], "reward_weights": [1, 2], "accuracy_reward": "count"}, None),
        ({"reward_funcs": ["own.py:own"], "accuracy_reward": "own"}, "--reward_funcs"),
        ({"tasks": [{"name": "train", "reward_funcs": ["own.py:own"], "accuracy_reward": None}]}, "--reward_funcs"),
        ({"tools": ["own.py:own"], "tool_names": ["own"]}, "--tools"),
        ({"reward_funcs": ["judge"], "judge_rubric": "rubrics/a.txt", "judge_max_score": 1}, "--judge_rubric"),
    ],
)
def test_an_export_is_asked_as_its_run_and_what_it_left_out_is_asked_for(model, capsys, config, refused):
    RunLog(model).start(0, 1, config | {"system_prompt": "Count."})
    assert cli.main(["export", model, "--output", "export"]) == 0
    if refused:
        assert evaluate("export") == 1 and f"Pass {refused}" in capsys.readouterr().err
    else:
        assert evaluate("export") == 0 and used("system_prompt", "reward_funcs") == ["Count.", ["count"]]


def test_code_that_the_user_names_is_run(model):
    Path("own.py").write_text(REWARD)
    RunLog(model).start(0, 1, {"reward_funcs": ["own.py:own", "format"], "reward_weights": [1, 2]})
    assert evaluate(model, reward_funcs="own.py:own") == 0 and summary("out")["sets"]["train"]["accuracy"]["mean"] == 1


def test_a_mixture_from_python_is_asked_task_by_task(model):
    def math(completions, **_):
        return [1.0] * len(completions)

    rows = load_rows("train.json")
    counts = Task("counts", rows, reward_funcs=["count"], style=PromptStyle("Count."), reward_flags={"point_radius": 3})
    small = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    args = VLMGRPOConfig("run", use_cpu=True, bf16=False, **small)
    VLMGRPOTrainer(model, math, args, [counts, Task("sums", rows)]).train()
    assert evaluate("run/checkpoint-1", dataset_name="counts=train.json") == 0
    assert used("system_prompt", "reward_funcs", "point_radius", of="counts") == ["Count.", ["count"], 3]
    assert evaluate("run/checkpoint-1", dataset_name="sums=train.json") == 1  # its `math` is not ours


def test_each_task_of_a_recipe_has_its_own_data_prompt_and_rewards(model):
    Path("other.json").write_text(json.dumps([{"problem": "Which?", "wanted": "1"}]))
    counts = {"name": "counts", "dataset_name": "x", "eval_dataset_name": "other.json", "solution_column": "wanted"}
    counts |= {"system_prompt": "Count.", "reward_funcs": ["count"]}
    tasks = [counts, {"name": "sums", "dataset_name": "y", "eval_dataset_name": "train.json"}]
    Path("recipe.yaml").write_text(json.dumps({"reward_funcs": ["math"], "tasks": tasks}))
    assert evaluate(model, config="recipe.yaml") == 0
    assert [used("system_prompt", of=name) for name in ("counts", "sums")] == [["Count."], [None]]
    assert [(line["set"], line["rewards"]) for line in completions("out")[:2]] == [
        ("counts", {"count": 1}),
        ("sums", {"math": 0}),
    ]
