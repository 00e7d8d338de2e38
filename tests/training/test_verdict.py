"""Real runs, from their validations to the verdict and the page. The model answers 0 or 1, whatever it is shown."""

import json
from importlib.util import find_spec

import pytest
from PIL import Image

from tests.evaluation.parrot import parrot
from tests.launching import flags, launch
from tests.report.conftest import browser, open_page  # noqa: F401 (fixtures)
from tests.rewards.judge.test_faults import mock  # noqa: F401 (a fixture)
from vlm_grpo import VLMGRPOConfig, VLMGRPOTrainer, cli
from vlm_grpo.data import load_rows
from vlm_grpo.errors import ConfigError, RewardError
from vlm_grpo.runlog import read_events

pytestmark = pytest.mark.slow

RUN = {"max_steps": 4, "num_generations": 16, "per_device_train_batch_size": 16, "max_completion_length": 3}
RUN |= {"learning_rate": 0.002, "lr_scheduler_type": "constant", "optim": "sgd", "logging_steps": 1}
RUN |= {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "eval_on_start": True, "eval_temperature": 0}
RUN |= {"use_cpu": True, "bf16": False, "max_pixels": 784}
MOSTLY_1 = "1" * 16 + "0" * 4


def fickle(completions, solution, problem, trainer_state, **_):
    """Teaches 1 in the first step, and 0 from then on."""
    taught = "1" if trainer_state.global_step < 1 else "0"
    wanted = [gold if "Held" in question else taught for gold, question in zip(solution, problem, strict=True)]
    return [float(f">{gold}<" in turns[0]["content"]) for turns, gold in zip(completions, wanted, strict=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return parrot("qwen2_vl", tmp_path_factory.mktemp("model"), ["<answer>0</answer>", "<answer>1</answer>"])


def write(folder, name, golds):
    rows = [{"image": f"{name}{at}.png", "problem": f"{name} {at}?", "solution": it} for at, it in enumerate(golds)]
    for at, row in enumerate(rows):
        Image.new("RGB", (28, 28), (at, len(name), 0)).save(folder / row["image"])
    (folder / f"{name}.json").write_text(json.dumps(rows))
    return str(folder / f"{name}.json")


@pytest.fixture
def build(model, tmp_path):
    def build(golds=MOSTLY_1, rewards=fickle, **changes):
        train, held_out = load_rows(write(tmp_path, "Train", "11")), load_rows(write(tmp_path, "Held", golds))
        args = VLMGRPOConfig(str(tmp_path / "run"), **RUN | changes)
        return VLMGRPOTrainer(model, rewards, args, train, {"val": held_out})

    return build


def verdicts(folder):
    return [event.data for event in read_events(folder) if event.kind == "verdict"]


def assert_is_of_the_first_steps_model(folder):
    """The last step's weights would score 0.2 with images shuffled."""
    assert [event.data["eval_val/mean"] for event in read_events(folder) if event.kind == "validation"][-1] == 0.2
    (figures,) = (each["figures"] for each in verdicts(folder))
    assert [figures[name][:5] for name in ("step 0", "step 1", "images shuffled")] == ["0.200", "0.800", "0.800"]


def test_a_run_that_gets_worse_says_so_and_every_wrong_row_can_be_found(build, tmp_path, open_page):  # noqa: F811
    build("0" * 14 + "1" * 4 + "22", ["accuracy", "format"], max_steps=10, eval_steps=10, save_strategy="no").train()
    page = open_page(tmp_path / "run" / "report.html")
    assert "Did training help? Step 10 is worse than step 0." in page.inner_text(".verdict.worse")
    warnings = " ".join(page.locator(".warning").all_inner_texts())
    assert "fell from 0.70 at step 0 to 0.20" in warnings and "The reward format has been 0 at every step" in warnings
    assert page.inner_text(".subject").split("\n")[1:] == [f"Data {tmp_path}/Train.json", "Rewards accuracy, format"]
    for control, value in {"#source": "Validation: val", "#step": "10", "#verdict": "wrong"}.items():
        page.select_option(control, value)
    assert "Showing 4 of 16 groups" in page.inner_text("#count") and page.locator(".group img").count() == 4
    page.locator(".follow").first.click()
    assert [each[:14] for each in page.locator(".moment h4").all_inner_texts()] == ["Step 0: right ", "Step 10: 0 of "]


@pytest.mark.parametrize("use_vllm", [False, True][: 1 + bool(find_spec("vllm"))])
def test_the_verdict_is_on_the_best_model_and_a_collapse_is_not_better(build, tmp_path, capsys, use_vllm):
    trainer = build(load_best_model_at_end=True, use_vllm=use_vllm, max_prompt_length=200)
    trainer.train()
    assert_is_of_the_first_steps_model(tmp_path / "run")
    verdict, printed = trainer.validator.verdicts["val"], capsys.readouterr().err
    assert verdict.gain.low > 0 and verdict.result == "unclear" and f"Did training help? val: {verdict}" in printed
    assert "Step 1 is not clearly better than always answering '1'." in printed and "the best of 4" in printed


def test_two_zero3_ranks_give_the_same_verdict(model, tmp_path):
    data = {
        "dataset_name": write(tmp_path, "Train", "11"),
        "eval_dataset_name": f"val={write(tmp_path, 'Held', MOSTLY_1)}",
    }
    given = RUN | data | {"reward_funcs": f"{__name__}:fickle", "load_best_model_at_end": True, "max_steps": 40}
    given |= {
        "model_name_or_path": model,
        "output_dir": tmp_path / "run",
        "early_stopping_patience": 3,
        "use_cpu": False,
    }
    with launch(["-m", "vlm_grpo", "train", *flags(**given)], tmp_path / "log") as run:
        run.succeed()
    assert_is_of_the_first_steps_model(tmp_path / "run")
    assert run.output.count("Did training help?") == run.output.count("The run ends at step 4") == 1


def test_patience_and_the_first_validation_survive_a_resume(build, tmp_path):
    usual = {"early_stopping_patience": 3, "load_best_model_at_end": True, "resume_from_checkpoint": "auto"}
    ends = [build(max_steps=steps, **usual).train().global_step for steps in (3, 40, 40)]
    assert ends == [3, 4, 4]
    assert_is_of_the_first_steps_model(tmp_path / "run")
    build(
        max_steps=6, question_template="{question}!", load_best_model_at_end=False, resume_from_checkpoint="auto"
    ).train()
    assert [*verdicts(tmp_path / "run")[0]["figures"]][:2] == ["step 5", "step 6"]  # step 0 was asked in other words


def test_patience_is_refused_with_no_validation(build):
    with pytest.raises(ConfigError, match="early_stopping_patience needs validation"):
        build(early_stopping_patience=1, eval_strategy="no")


def test_an_error_in_the_last_control_does_not_cost_the_model(build, tmp_path, capsys):
    def fails_at_the_end(**keywords):
        if trainer.state.global_step == 1 and not trainer.is_in_train:
            raise ConnectionError("The grader is gone.")
        return fickle(**keywords)

    trainer = build(rewards=fails_at_the_end, max_steps=1)
    assert trainer.train().global_step == 1 and "There is no verdict on this run." in capsys.readouterr().err


def test_the_page_of_a_run_whose_judge_dies_says_so(build, tmp_path, mock, open_page):  # noqa: F811
    trainer = build("01", ["judge", "format"], judge_url=mock.url, judge_retries=0, max_steps=400, eval_strategy="no")
    mock.reply = lambda *_: '{"score": 1}' if len(mock.requests) < 4 else 401
    with pytest.raises(RewardError):
        trainer.train()
    page = open_page(tmp_path / "run" / "report.html")
    assert page.inner_text(".state") == "Failed" and "401" in page.locator(".warning").last.inner_text()
    assert "already solves" not in page.inner_text("#overview") and not verdicts(tmp_path / "run")


def test_eval_counts_what_the_judge_fails_on_and_calls_none_of_it_wrong(model, tmp_path, mock, capsys):  # noqa: F811
    mock.reply = lambda answer, request: "No verdict." if answer == "0" or "Held 1?" in str(request) else '{"score": 1}'
    given = {"dataset_name": write(tmp_path, "Held", "111"), "output_dir": tmp_path / "eval", "judge_url": mock.url}
    assert cli.main(["eval", *flags(model_name_or_path=model, reward_funcs="judge", num_generations=8, **given)]) == 0
    result = json.loads((tmp_path / "eval" / "summary.json").read_text())["sets"]["Held"]
    assert [result[name]["mean"] for name in ("accuracy", "shuffled", "commonest")] == [1, 1, 1]
    assert result["metrics"]["ungraded_rows"] == 1 and 8 < result["metrics"]["failed_completions"] < 24
    assert cli.main(["compare", *[str(tmp_path / "eval")] * 2]) == 0
    assert "could not grade them: 1 row(s)" in (printed := capsys.readouterr().out) and "failed on them" in printed
