"""The README's commands and examples run as written, on a tiny model, and the manual's links lead somewhere."""

import json
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from tests import tiny
from tests.engines.vllm.rig import needs_vllm
from tests.launching import AS_INSTALLED, ROOT, Launch, flags, free_port, logged, write_rows
from vlm_grpo.cli import main


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


LINES = [line for block in blocks("README.md", "bash") for line in block.replace("\\\n", " ").splitlines()]
QUICKSTART, TESTS, CHECK, PLAN, TRAIN, REPORT = (shlex.split(line, comments=True) for line in LINES)  # all are run
in_the_venv = pytest.mark.skipif(Path(sys.prefix).resolve() != (ROOT / ".venv").resolve(), reason="would install")


@pytest.mark.slow
@in_the_venv
def test_the_quickstart_trains_and_ends_with_the_reports_path(tiny_model, tmp_path):
    small = flags(model_name_or_path=tiny_model("smolvlm"), max_steps=1, held_out_size=4, output_dir=tmp_path / "demo")
    with Launch([*QUICKSTART, *small], tmp_path / "log", AS_INSTALLED) as run:
        run.succeed()
    assert {"before", "after", "majority", "shuffled"} <= json.loads(
        (tmp_path / "demo" / "demo.json").read_text()
    ).keys()
    assert run.output.strip().endswith(str(tmp_path / "demo" / "report.html"))


@pytest.mark.slow
@in_the_venv
def test_the_test_command_reaches_pytest(tmp_path):
    with Launch([*TESTS, "-n0", "tests/packing/test_budget.py"], tmp_path / "log") as run:
        run.succeed()
    assert " passed" in run.output


@pytest.fixture
def on_a_tiny_model(tiny_model, tmp_path):
    ours = {"data/train.json": write_rows(tmp_path), "Qwen/Qwen3.5-9B": tiny_model(), "out": str(tmp_path / "out")}
    return lambda command: [ours.get(word, word) for word in command]


@pytest.mark.slow
def test_the_commands_before_training(on_a_tiny_model, capsys):
    assert main(on_a_tiny_model(CHECK)[1:]) == 0 and "No faults found" in capsys.readouterr().out
    assert main(on_a_tiny_model(PLAN)[1:]) == 0 and "7 rank(s) and ZeRO-3" in capsys.readouterr().out


@pytest.mark.slow
@needs_vllm
def test_the_eight_gpu_commands_on_two_cpu_ranks(on_a_tiny_model, tmp_path):
    train, report = on_a_tiny_model(TRAIN), on_a_tiny_model(REPORT)
    train[2:2] = flags(num_processes=2, main_process_port=free_port())
    with Launch([*train, *flags(max_steps=1, max_completion_length=8)], tmp_path / "log") as run:
        run.succeed()
    assert logged(tmp_path / "out" / "checkpoint-1", "rewards/math/mean") == [0]
    assert logged(tmp_path / "out" / "checkpoint-1", "rollout/logp_gap")[0] < 1e-4
    (tmp_path / "out" / "report.html").unlink()
    assert main(report[1:]) == 0 and (tmp_path / "out" / "report.html").exists()


@pytest.mark.slow
def test_the_python_example(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data")
    [example] = blocks("README.md", "python")
    exec(example.replace("Qwen/Qwen3.5-2B", tiny_model("qwen3_5")).replace("max_steps=100", "max_steps=1"), {})
    assert Path("out/report.html").is_file()
    assert logged("out/checkpoint-1", "rewards/brevity/mean")[0] < 0 and tiny.load("out")


@pytest.mark.slow
def test_the_examples_of_extending(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    shutil.copy(write_rows(tmp_path / "data"), "data/charts.json")
    start, *examples = blocks("docs/extending.md", "python")
    short = {"max_steps": 1, "max_completion_length": 4, "num_generations": 2}
    exec(start.replace("Qwen/Qwen3.5-2B", tiny_model()), names := {})
    names["VLMGRPOConfig"] = partial(names["VLMGRPOConfig"], **short)
    for example in examples:
        assert len(example.splitlines()) < 15
        exec(example, names)
    assert logged("runs/reward/checkpoint-1", "rewards/brevity/mean")[0] < 0
    assert logged("runs/advantage/checkpoint-1", "rollout/accuracy") == [0]
    assert logged("runs/loss/checkpoint-1", "mine/surprise")[0] > 0
    assert logged("runs/mixture/checkpoint-1", "tasks/charts/share") == [0.75]

    Path("tasks.yaml").write_text(*blocks("docs/extending.md", "yaml"))
    assert main(["train", *flags(config="tasks.yaml", model_name_or_path=tiny_model(), output_dir="a", **short)]) == 0
    assert logged("a/checkpoint-1", "tasks/charts/rewards/relaxed/mean") == [0]
    [command] = blocks("docs/extending.md", "bash")
    ours = dict.fromkeys(["Qwen/Qwen3-VL-2B-Instruct", "runs/teacher"], tiny_model())
    words = [ours.get(word, word) for word in shlex.split(command.replace("\\\n", " "))]
    assert main([*words[1:], *flags(**short)]) == 0
    assert logged("runs/student/checkpoint-1", "teacher/kl") == pytest.approx([0], abs=1e-5)  # it is its own teacher


def prose(page):
    """Without code blocks, in which a comment looks like a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(link, page):
    target, _, anchor = link.partition("#")
    path = page.parent / target if target else page
    if not (anchor and path.exists()):
        return path.exists()
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_in_the_manual_has_its_page_and_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    assert [f"{page.name}: {link}" for page in pages for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(links(ROOT / "README.md"))


def test_every_page_that_the_code_names_exists():
    patterns = ("vlm_grpo/**/*.py", "data_tools/*.py", "benchmarks/*.*", "launch/*.*")
    code = " ".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    named = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", code)
    assert [link for link in named if not leads_somewhere(link, ROOT / "README.md")] == []
