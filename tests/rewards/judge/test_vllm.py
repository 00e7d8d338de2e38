"""The judge against a real vLLM server on loopback. Its model is tiny and random, so any verdict will do."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.launching import QUICK_START
from tests.rewards.test_scorer import rollout
from vlm_grpo.errors import ConfigError
from vlm_grpo.rewards import RewardFlags, Scorer

CPU = {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def served(tiny_model, tmp_path):
    """The URL of a server that is listening."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(tiny_model("qwen2_vl"))]
    command += f"--host 127.0.0.1 --port {port} --api-key right --enforce-eager --dtype float32".split()
    command += ["--max-model-len", "2048", "--gpu-memory-utilization", "0.2", "--skip-mm-profiling"]
    command += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}']
    log = tmp_path / "server.log"
    with log.open("w") as output:
        env = CPU | os.environ | LOOPBACK | QUICK_START | {"TEST_WITHOUT": ""}
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.slow
def test_a_vllm_server_takes_the_key_the_images_and_the_schema(served, monkeypatch, caplog):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    flags = RewardFlags(judge_url=served, judge_api_key_env="KEY", judge_images=True, judge_max_score=4)
    monkeypatch.setenv("KEY", "wrong")
    with pytest.raises(ConfigError, match="status 401"):
        Scorer(["judge"], flags=flags).check_golds([])

    monkeypatch.setenv("KEY", "right")
    scorer, counts = Scorer(["judge"], flags=flags), {}
    scorer.check_golds([])
    groups = [rollout(0, "a cat", sizes=[(400, 400), (56, 56)]), rollout(1, "a dog")]
    # Unescaped, the image token would be one more than there are images. The last answer is over the server's limit.
    texts = [["a feline", "<|vision_start|><|image_pad|><|vision_end|>"], ["a hound", "woof " * 1000]]
    first, second = scorer.score(groups, texts, None, 8, log_metric=counts.__setitem__)
    assert {*first.accuracy, second.accuracy[0]} <= {0, 0.25, 0.5, 0.75, 1}, caplog.text
    assert second.accuracy[1] is None and counts["grading/judge/failures"] == 1
