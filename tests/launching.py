"""Real launches: `accelerate launch` on CPU ranks, and the processes that they leave."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from tests import tiny

ROOT = Path(__file__).parents[1]
QUICK_START = {"PYTHONPATH": str(ROOT / "tests/start_up"), "TEST_WITHOUT": "vllm mlflow wandb sklearn bitsandbytes"}
AS_INSTALLED = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}  # undoes QUICK_START


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def flags(**values):
    words = []
    for name, value in values.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return words


def write_rows(folder, images_per_row=(1, 0, 2, 0), repeats=2):
    """A train.json with real image files. Unshuffled on two ranks, the default gives rank 1 text rows only."""
    rows = []
    for row, count in enumerate(list(images_per_row) * repeats):
        names = [f"{row}_{number}.png" for number in range(count)]
        for number, name in enumerate(names):
            tiny.noise_image(10 * row + number, (56 + 28 * number, 56)).save(folder / name)
        rows.append({"images": names, "problem": f"Question {row}?", "solution": str(row)})
    (folder / "train.json").write_text(json.dumps(rows))
    return str(folder / "train.json")


def write_held_out(rows):
    """Beside a JSON or JSON Lines file of rows, the same with other questions."""
    path = Path(rows).with_stem("held_out")
    path.write_text(Path(rows).read_text().replace('"problem": "', '"problem": "And: '))
    return str(path)


class Launch:
    """A running command. Every process that it starts carries a mark in its environment, by which it is found."""

    def __init__(self, command, log, env=None):
        self.mark, self.log = uuid.uuid4().hex, Path(log)
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "TEST_LAUNCH": self.mark,
            **QUICK_START,
            **(env or {}),
        }
        with self.log.open("w") as output:
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def processes(self):
        return [
            p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_LAUNCH") == self.mark
        ]

    def rank(self, number):
        own = [p for p in self.processes() if p.info["environ"].get("RANK") == str(number)]
        return min(own, key=lambda process: process.create_time())

    def wait(self, timeout=600):
        return self.process.wait(timeout)

    def succeed(self, timeout=600):
        assert self.wait(timeout) == 0, self.output[-6000:]

    def wait_until(self, condition, timeout=600):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-6000:]
            time.sleep(0.005)

    def leftovers(self, patience=20):
        """The commands of the processes that outlive it."""
        deadline = time.monotonic() + patience
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        return [process.cmdline() for process in left]

    def kill(self):
        for process in self.processes():
            try:
                process.kill()
            except psutil.NoSuchProcess:
                continue
        self.process.wait()


def launch(arguments, log, ranks=2, config="zero3", launcher_flags=(), env=None):
    """`accelerate launch`, with `arguments` such as ["-m", "vlm_grpo", "train", ...] or a script's path."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"launch/accelerate_{config}.yaml"]
    command += [*flags(num_processes=ranks, main_process_port=free_port()), *launcher_flags]
    return Launch([*command, *map(str, arguments)], log, env)


def logged(checkpoint, key):
    """A metric's values, step by step, from a checkpoint's trainer state."""
    history = json.loads((Path(checkpoint) / "trainer_state.json").read_text())["log_history"]
    return [line[key] for line in history if key in line]
