import subprocess
import sys
import time

import pytest

from vlm_grpo.cli import main
from vlm_grpo.report.curves import MAX_POINTS, LoggedRun, charts, lines, load_runs
from vlm_grpo.report.overview import Overview
from vlm_grpo.runlog.events import Event
from vlm_grpo.runlog.health import Series
from vlm_grpo.runlog.writer import RunLog


def start_run(folder):
    log = RunLog(folder)
    log.start(0, 10, {})
    log.metrics(1, {"reward": 0.5})
    return folder


def test_the_page_goes_in_the_first_folder_and_needs_no_torch(tmp_path):
    first, second = start_run(tmp_path / "a"), start_run(tmp_path / "b")
    script = "import sys; from vlm_grpo.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "report", first, second], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{first / 'report.html'}\n")
    assert list(tmp_path.glob("*/report.html")) == [first / "report.html"]


def test_output_names_another_file(tmp_path, capsys):
    run = start_run(tmp_path / "run")
    assert main(["report", str(run), "--output", str(tmp_path / "page.html")]) == 0
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "page.html"]
    assert main(["report", str(run), "--output", str(tmp_path / "missing" / "page.html")]) == 1
    assert "Cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["", "run/checkpoint-5", "run/run.jsonl"])
def test_a_near_miss_is_pointed_to_the_run(tmp_path, capsys, given):
    (start_run(tmp_path / "run") / "checkpoint-5").mkdir()
    assert main(["report", str(tmp_path / given)]) == 1
    assert f"Did you mean {tmp_path / 'run'}?" in capsys.readouterr().err


def test_a_file_from_another_program_is_refused(tmp_path, capsys):
    (tmp_path / "run.jsonl").write_text('{"loss": 1}\n')
    assert main(["report", str(tmp_path)]) == 1
    assert "vlm-grpo did not write it" in capsys.readouterr().err


def test_runs_in_folders_of_one_name_are_told_apart(tmp_path):
    runs = load_runs([start_run(tmp_path / name / "out") for name in "ab"])
    assert [run.name for run in runs] == ["a/out", "b/out"]


def test_the_status_leaves_out_the_time_between_a_crash_and_its_resume():
    start, now = {"max_steps": 40, "config": {}}, time.time()
    events = [Event("start", 0, 0, start), Event("metrics", 10, 600, {})]
    events += [Event("start", 10, now - 600, start), Event("metrics", 20, now, {})]
    run = LoggedRun("run", "", events, {}, [])
    assert (Overview(run).progress, Overview(run).time_left) == ("Step 20 of 40, after 20 min.", "About 20 min left.")
    events.append(Event("end", 20, now, {}))
    assert Overview(run).state == "Stopped early"


def test_a_short_run_gets_no_arrow_and_a_longer_one_compares_its_thirds():
    def figure(*values):
        series = {"reward": Series(list(range(1, len(values) + 1)), list(values))}
        (shown,) = Overview(LoggedRun("run", "", [], series, [])).figures
        return shown.first, shown.last

    assert figure(0.9, 0.2, 0.4) == (None, "0.500")
    assert figure(0.7, 0.1, 0.1, 0.4, 0.5, 0.6, 0.8, 0.8, 0.5) == ("0.300", "0.700")


def test_tasks_and_a_teacher_have_main_charts_and_a_flat_diagnostic_has_none():
    main = ["reward", "tasks/maps/accuracy", "tasks/maps/reward", "teacher/kl", "perception/kl"]
    series = {key: Series([1, 2], [0, 0]) for key in [*main, "tasks/maps/share", "completions/clipped_ratio"]}
    assert [chart.key for chart in charts([LoggedRun("run", "", [], series, [])]) if chart.main] == main


def test_a_very_long_curve_is_averaged_down_and_keeps_its_end():
    steps = list(range(1, 4 * MAX_POINTS + 1))
    (line,) = lines([LoggedRun("run", "", [], {"reward": Series(steps, [step % 2 for step in steps])}, [])], "reward")
    assert line["steps"] == steps[3::4] and set(line["values"]) == {0.5}


@pytest.mark.parametrize(
    ("logged", "charted"),
    [
        (["eval_a/mean", "eval_b/mean", "eval_a/pass@4", "eval_mean"], ["eval_a/mean", "eval_b/mean"]),
        (["eval_mean", "eval_reward", "eval_rewards/math"], ["eval_mean"]),
        (["eval_loss", "eval_runtime"], ["eval_loss"]),
    ],
)
def test_validation_has_a_main_chart_for_named_sets_a_lone_set_and_a_loss(logged, charted):
    run = LoggedRun("run", "", [], {key: Series([1], [0.5]) for key in logged}, [])
    assert [chart.key for chart in charts([run]) if chart.main] == charted


def test_tools_waiting_and_staleness_have_main_charts():
    logged = ["tools/call_frequency", "tools/a_new_one", "perf/trainer_wait_share", "perf/engine_wait_share"]
    logged += ["rollout/version_lag"]
    run = LoggedRun("run", "", [], {key: Series([1], [0.5]) for key in [*logged, "loss", "reward"]}, [])
    assert [chart.key for chart in charts([run]) if chart.main] == ["reward", *logged]
