"""The package works outside the checkout. Its requirements come from the tests' own environment."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.launching import ROOT, flags

UV = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
SCRIPT = """
import sys, vlm_grpo
from vlm_grpo.cli import main
from vlm_grpo.config.machine import deepspeed_config

for path in [vlm_grpo.__file__, *map(deepspeed_config, ["zero2", "zero3", "zero3_offload"])]:
    assert path.startswith(sys.argv[1]), path
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.skipif(not UV or not (ROOT / ".git").exists(), reason="needs uv and a git clone")
@pytest.mark.slow
def test_the_installed_demo_trains_and_finds_the_deepspeed_configs(tiny_model, tmp_path):
    def run(*command, **options):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    site, here = tmp_path / "site", ["--python", sys.executable, "--no-build-isolation"]
    run("git", "clone", "--quiet", ROOT, "clone")
    run(UV, "build", *here, "clone", "--out-dir", "dist")  # by way of the source archive
    sources, files = {site: next(tmp_path.glob("dist/*.whl")), tmp_path / "git": f"vlm-grpo @ git+file://{ROOT}"}, []
    for target, source in sources.items():
        run(UV, "pip", "install", *here, "--no-deps", "--no-cache", "--target", target, source)
        files.append({path.relative_to(target) for path in (target / "vlm_grpo").rglob("*")})
    assert files[0] == files[1]
    env = os.environ | {"PYTHONPATH": str(site)}
    assert "demo" in run(site / "bin" / "vlm-grpo", "--help", env=env)
    small = flags(model_name_or_path=tiny_model("smolvlm"), max_steps=2, held_out_size=4, output_dir="demo")
    run(sys.executable, "-c", SCRIPT, site, "demo", *small, env=env)
    assert "after" in json.loads((tmp_path / "demo" / "demo.json").read_text())
    assert "uPlot" in (tmp_path / "demo" / "report.html").read_text()
