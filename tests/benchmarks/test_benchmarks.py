"""The benchmarks' machinery, on small shapes. No time is asserted."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import episodes, gpu_check, packing
from benchmarks.contestants import Contestant
from benchmarks.workloads import MODELS, TINY, Workload, arithmetic_ratio, shrunk
from tests.launching import ROOT, Launch
from tests.training.fixtures import Gradients, assert_close
from tests.training.scripts import save_with_tools

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["qwen2.5-vl-3b", "qwen3.5-2b"])
def test_the_gpu_check_passes_in_bf16_and_fails_on_a_wrong_layout(name, monkeypatch):
    model, family = packing.build_model(shrunk(MODELS[name]), torch.bfloat16)
    assert packing.compare("small", model, family, TINY, repeats=1)
    swapped = packing.PackedLayout((89,), (tuple(reversed(TINY.lengths)),))
    monkeypatch.setattr(packing.PackedLayout, "of", lambda *_: swapped)
    assert not packing.compare("small", model, family, TINY, repeats=1)


def test_the_gpu_check_fails_if_the_flash_kernel_is_rejected(monkeypatch, capsys):
    monkeypatch.setattr(packing, "kernel_for", lambda device, dtype, head_size: None if head_size == 32 else object())
    assert gpu_check.main(["parity-qwen2-vl", "--tiny"]) == 1
    output = capsys.readouterr().out
    assert "the flash kernel for heads of size 32 was rejected" in output  # the tower's
    assert "parity in torch.bfloat16 holds" in output


def test_the_gpu_check_fails_if_an_installed_delta_rule_kernel_is_rejected(monkeypatch, capsys):
    built = packing.build_model(shrunk(MODELS["qwen3.5-2b"]))
    assert packing.has_kernels(*built)
    monkeypatch.setattr(packing, "find_spec", lambda name: name == "fla")  # and the rule is still PyTorch's
    assert not packing.has_kernels(*built) and "flash-linear-attention was rejected" in capsys.readouterr().out


def test_the_gpu_check_runs_to_its_end_with_only_the_libraries_that_it_lists(tmp_path):
    absent = ["av", "chardet", "rapidfuzz", "openai", "openpyxl", "sklearn", "scipy", "vllm"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    env = {"PYTHONPATH": str(tmp_path), "PYTHON": sys.executable}
    words = ["speed", "memory", "train-qwen3.5", "--tiny", "--repeats", "1"]  # the other parts need no more
    with Launch([ROOT / "benchmarks/gpu_check.sh", *words], tmp_path / "log", env) as run:
        run.succeed()
    for part in ("update against stock TRL: ", "MFU: ", "peak memory: planned ", "step 3: grad_norm", "check passed"):
        assert part in run.output


def test_the_gpu_check_runs_the_chosen_parts_and_goes_on_after_one_that_fails(monkeypatch, capsys):
    started = []
    monkeypatch.setattr(gpu_check.subprocess, "call", lambda words: started.append(words[3]) or words[3] == "speed")
    assert gpu_check.main(["train", "speed", "--tiny"]) == 1
    assert started == ["speed", "train-qwen2-vl", "train-qwen3.5"] and "FAILED in speed," in capsys.readouterr().out


@pytest.mark.parametrize(("triton", "tilelang"), [("3.6.0", False), ("3.6.0", True), ("3.7.1", False)])
def test_with_an_old_triton_the_gpu_check_takes_tilelang_or_leaves_fla_out(triton, tilelang, monkeypatch):
    monkeypatch.setattr(gpu_check, "ON_GPU", True)
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: name == "fla" or tilelang)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    monkeypatch.setitem(sys.modules, "fla", "installed")
    monkeypatch.setenv("FLA_TILELANG", "0")
    gpu_check.allow_for_old_triton()
    assert (sys.modules["fla"] is None) == (triton == "3.6.0" and not tilelang)
    assert os.environ["FLA_TILELANG"] == str(int(tilelang))


@pytest.mark.parametrize(("name", "scale"), [("qwen2-vl-2b", 1), ("qwen3.5-2b", 5)])  # longer, to fill its chunks
def test_the_arithmetic_ratio_is_close_to_a_count_of_the_products(name, scale):
    (model, family), work = packing.build_model(shrunk(MODELS[name])), Workload(60 * scale, ((112, 84),), 8, 10 * scale)
    model.gradient_checkpointing_disable()
    counts = []
    for run in (packing.padded, packing.shared):
        with FlopCounterMode(display=False) as counter:
            run(model, family, packing.random_group(family, work))
        counts.append(counter.get_total_flops())
    assert arithmetic_ratio(work, model.config) == pytest.approx(counts[0] / counts[1], rel=0.1)


def test_both_contestants_do_the_same_work(tiny_model):
    found = []
    for stock in (False, True):
        contestant, recorder = Contestant(tiny_model(), TINY, stock, micro_batch=2), Gradients()
        contestant.trainer.add_callback(recorder)
        contestant.make_resident()
        contestant.update(), contestant.step()
        assert len(contestant.prompt_ids) == TINY.prompt_tokens
        found.append(recorder.steps[:1])
    assert_close(*found)


def test_both_contestants_play_the_same_episodes(tmp_path):
    model, found = save_with_tools("qwen3_vl", tmp_path), []
    for stock in (False, True):
        contestant, recorder = episodes.EpisodeContestant(model, episodes.SMALLEST, stock), Gradients()
        contestant.trainer.add_callback(recorder)
        contestant.step()
        found.append(recorder.steps)
    assert_close(*found)
