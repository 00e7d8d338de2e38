import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.conftest import command_of, install, last
from tests.launching import ROOT, Launch, flags, free_port, logged, write_held_out, write_rows

# Slurm's two commands, for a job whose two machines are both this one.
SCONTROL = "#!/bin/sh\nprintf '127.0.0.1\\n127.0.0.1\\n'\n"
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""


@pytest.mark.parametrize(
    ("name", "command", "ranks"),
    [
        ("trance", "train", 7),
        ("trance_sft", "sft", 8),
        ("geoqa", "train", 2),
        ("char_count", "train", 1),
        ("math_curriculum", "train", 4),
        ("grounding", "train", 2),
        ("chartqa", "train", 1),
        ("video", "train", 4),
        ("zoom", "train", 7),
    ],
)
def test_a_script_launches_its_recipe_and_passes_flags_through_unchanged(script, name, command, ranks):
    extra = ["--system_prompt", "Two words; $HOME and *", "--question_template", ""]
    (call,) = script(f"{name}.sh", *extra)
    assert last(call, "--num_processes") == str(ranks)
    assert command_of(call)[:3] == [command, "--config", str(ROOT / f"launch/{name}.yaml")]
    assert call[-4:] == extra
    assert json.loads(Path(last(call, "--deepspeed_config_file")).read_text())["zero_optimization"]["stage"] == 3


def test_the_environment_sets_the_ranks_the_machines_and_the_config(script):
    env = {"RANKS": "3", "MACHINES": "2", "MACHINE_RANK": "1", "MAIN_IP": "127.0.0.1", "MAIN_PORT": "1234"}
    (call,) = script("geoqa.sh", ACCELERATE_CONFIG="mine.yaml", **env)
    names = ["num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port", "config_file"]
    assert [last(call, f"--{name}") for name in names] == ["6", "2", "1", "127.0.0.1", "1234", "mine.yaml"]
    assert "--deepspeed_config_file" not in call


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"RANKS": "all"}, "RANKS must be"),
        ({"MACHINES": "2", "MACHINE_RANK": "0"}, "set MAIN_IP"),
        ({"MACHINES": "2", "MAIN_IP": "127.0.0.1"}, "set MACHINE_RANK"),
        ({"MACHINES": "2", "MAIN_IP": "127.0.0.1", "MACHINE_RANK": "2"}, "from 0 to 1"),
    ],
)
def test_a_launch_that_would_wait_for_ever_is_refused(script, env, message):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        script("geoqa.sh", **env)
    assert message in failure.value.stderr


# Machine 0's route to its own address: through `lo`, from an address that another interface holds.
IP = """#!/bin/sh
case "$*" in
    "-o route get 127.0.0.5") echo "local 127.0.0.5 dev lo table local src 127.0.0.5 uid 0" ;;
    "-o address show to 127.0.0.5") echo "3: ib0    inet 127.0.0.5/24 scope global ib0" ;;
    *) exit 2 ;;
esac
"""


def test_gloo_gets_the_interface_towards_the_main_machine(script, tmp_path):
    def interface(**env):
        script("geoqa.sh", **{"MACHINES": "2", "MACHINE_RANK": "0"} | env)
        return (tmp_path / "calls.jsonl.interface").read_text()

    if shutil.which("ip"):
        assert interface(MAIN_IP="127.0.0.1") == interface(MAIN_IP="localhost") == "lo"
    install(tmp_path / "bin", "ip", IP)
    assert interface(MAIN_IP="127.0.0.5") == "ib0"
    assert interface(MAIN_IP="127.0.0.5", GLOO_SOCKET_IFNAME="mine") == "mine"
    assert interface(MAIN_IP="127.0.0.6") == interface(MAIN_IP="127.0.0.5", MACHINES="1") == ""


@pytest.mark.parametrize(
    ("driver", "env", "message"),
    [
        ("570.86.15", {}, "driver 580 or newer. This machine has 570.86.15"),
        ("580.65.06", {"CC": "no-such-compiler"}, "C compiler"),
        ("570.86.15", {"CC": "no-such-compiler", "SKIP_DRIVER_CHECK": "1"}, "C compiler"),
    ],
)
def test_the_installer_checks_a_gpu_machine_before_it_downloads(driver, env, message, tmp_path):
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    shutil.copy(ROOT / "setup.cfg", tmp_path)
    install(tmp_path / "bin", "nvidia-smi", f"#!/bin/sh\necho {driver}\n")
    env = os.environ | env | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHON": sys.executable}
    done = subprocess.run([tmp_path / "launch/install.sh", "vllm"], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_each_stage_gets_its_own_flags_and_the_second_starts_from_the_first(script):
    words = "--model_name_or_path base --output_dir out --sft --learning_rate 1 --grpo --beta 2"
    first, second = map(command_of, script("trance_two_stage.sh", *words.split()))
    assert (first[0], last(first, "--model_name_or_path"), last(first, "--output_dir")) == ("sft", "base", "out/sft")
    assert (last(second, "--model_name_or_path"), last(second, "--output_dir")) == ("out/sft", "out/grpo")
    assert {"--learning_rate", "--beta"} & {*first} == {"--learning_rate"}
    assert {"--learning_rate", "--beta"} & {*second} == {"--beta"}


def test_the_first_stage_runs_until_it_has_finished_and_again_only_if_asked(script):
    def stages(*words):
        return [command_of(call)[0] for call in script("trance_two_stage.sh", *words)]

    with pytest.raises(subprocess.CalledProcessError):
        script("trance_two_stage.sh", RECORDER_STATUS="143")
    assert stages() == ["sft", "train"]
    assert (
        stages() == stages("--grpo", "--overwrite_output_dir") == stages("--overwrite_output_dir", "false") == ["train"]
    )
    assert stages("--overwrite_output_dir") == stages("--sft", "--overwrite_output_dir", "true") == ["sft", "train"]


@pytest.mark.parametrize("cpus", ["48", ""])
def test_srun_gets_the_cpus_of_the_job(cpus, tmp_path):
    install(tmp_path / "bin", "scontrol", SCONTROL)
    install(tmp_path / "bin", "srun", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    job = {"SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": cpus}
    env = job | {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    words = subprocess.check_output(["bash", ROOT / "launch/slurm.sbatch", "x.sh"], env=env, text=True).splitlines()
    assert [word for word in words if "cpus" in word or not word] == (["--cpus-per-task=48"] if cpus else [])


@pytest.mark.slow
def test_the_slurm_example_trains_one_model_on_two_machines(tiny_model, tmp_path):
    install(tmp_path / "bin", "scontrol", SCONTROL)
    install(tmp_path / "bin", "srun", SRUN)
    env = {
        "PATH": os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_NODELIST": "here[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "MAIN_PORT": str(free_port()),
        "RANKS": "1",
    }
    rows = write_rows(tmp_path, repeats=1)
    words = flags(model_name_or_path=tiny_model(), dataset_name=rows, eval_dataset_name=f"geoqa={write_held_out(rows)}")
    words += flags(output_dir=tmp_path / "out", generation_batch_size=10, gradient_accumulation_steps=1, max_steps=1)
    words += flags(min_pixels=3136, max_completion_length=4, bf16=False, use_vllm=False, optim="adamw_torch")
    with Launch(["bash", "launch/slurm.sbatch", "launch/geoqa.sh", *words], tmp_path / "log", env) as job:
        job.succeed()
    checkpoint = tmp_path / "out/checkpoint-1"
    assert len(list(checkpoint.glob("global_step*/*optim_states.pt"))) == 2
    assert set(logged(checkpoint, "eval_geoqa/rows")) == {4}
