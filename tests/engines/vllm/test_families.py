"""The other families, each with one more thing that needs an engine of its own."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from peft import LoraConfig, get_peft_model

from tests import tiny
from tests.engines.driving import generate
from tests.engines.vllm.rig import Rig, engine_processes, is_alive, like_a_gpu, needs_vllm, with_lora
from tests.engines.vllm.test_models import BF16
from tests.engines.vllm.videos import WITH_VIDEO, video_gaps
from vlm_grpo.engines.vllm.fleet import CUDA_IPC, NCCL

pytestmark = [needs_vllm, pytest.mark.slow]


def check_follows_updates(rig):
    """The engine also asserts, for each prompt, that it arrives at the trainer's ids."""
    sent = []
    for _ in range(3):
        rig.engine.rest()
        rig.update()
        sent.append(rig.sync())
        assert rig.gap() < 1e-4
    assert not rig.family.has_tower or rig.gap(rig.awkward_rollouts()) < 1e-4
    return sent


@pytest.mark.filterwarnings("ignore:.*tie")
def test_qwen2_5_vl_with_merged_adapters_on_parts_of_fused_layers_and_on_a_tied_head(tmp_path):
    model, processor = tiny.build("qwen2_5_vl")
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["v_proj", "up_proj", "lm_head"]))
    rig = Rig(model, processor, tmp_path, **WITH_VIDEO)
    with closing(rig.engine):
        first, later, _ = check_follows_updates(rig)
        assert video_gaps(rig).max() < 1e-4
    layers = {name.split(".")[-2] for name in later}
    assert later < first and layers == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"}


def test_qwen3_vl_wakes_with_the_current_weights_and_no_frozen_one_is_sent_again(tmp_path, monkeypatch, caplog):
    like_a_gpu(monkeypatch)
    rig = Rig(*tiny.build("qwen3_vl"), tmp_path, mode="colocate", sleep=True, max_restarts=0, **WITH_VIDEO)
    monkeypatch.setattr(rig.fleet, "best_route", lambda device: CUDA_IPC)  # which fails with no GPU
    everything = set(rig.model.state_dict())
    with closing(rig.engine):
        assert check_follows_updates(rig) == [everything] * 3
        rig.engine.rest()
        rig.update()
        text_only = [prompt for prompt in rig.prompts if not prompt.media]
        groups = generate(rig.engine, text_only, rig.sampling, [0])  # with no sync, after a sleep that dropped all
        assert groups[0].version == rig.version and rig.gap(groups) < 1e-4

        rig.model.model.visual.requires_grad_(False)
        assert check_follows_updates(rig)[1:] == [{name for name in everything if "visual" not in name}] * 2
        rig.engine.rest(), rig.engine.rest()
        assert rig.sync() == set() and rig.gap() < 1e-4 and video_gaps(rig).max() < 1e-4
    assert re.findall(r"Sleep of level (\d)", (tmp_path / "vllm.log").read_text()) == list("2221111")
    assert "through shared memory in place of CUDA IPC" in caplog.text


def test_the_runner_and_scheduler_that_a_gpu_gets_follow_the_adapter(tmp_path, monkeypatch):
    like_a_gpu(monkeypatch, runner=True)
    model, processor = tiny.build("qwen2_5_vl")
    model = with_lora(model, use_rslora=True, rank_pattern={"k_proj": 9})
    rig = Rig(model, processor, tmp_path, mode="colocate", sleep=True, **WITH_VIDEO)
    rig.sampling = replace(rig.sampling, max_tokens=3)
    with closing(rig.engine):
        rig.sync()
        rig.update()
        assert rig.gap() > 0.01
        rig.engine.rest()
        assert rig.sends_only_the_adapter() and rig.gap() < 1e-4 and video_gaps(rig).max() < 1e-4
        flow = rig.flow(recompute=True)  # a step that was scheduled ahead must keep the old weights' stamp
        tickets, old = rig.update_in_mid_completion(flow, rig.prompts[:1], tokens=16)
        groups = flow.collect(tickets)
        assert len({*groups[0].completions[0].turns[0].versions}) == 2 and rig.stamped_gap(groups, old) < 1e-4
    log = (tmp_path / "vllm.log").read_text()
    assert "Using V2 Model Runner" in log and "async scheduling True" in log


def test_qwen3_5_reads_images_under_the_gpu_runner_in_bf16_with_a_float32_head(tmp_path, monkeypatch):
    like_a_gpu(monkeypatch, runner=True)
    model, processor = tiny.build("qwen3_5", BF16["text"])
    settings = {"mode": "colocate", "sleep": True, "dtype": "bfloat16", "float32_head": True, "max_num_seqs": 3}
    rig = Rig(with_lora(model, encoder=True), processor, tmp_path, **settings)
    rig.sampling = replace(rig.sampling, max_tokens=3)
    with closing(rig.engine):
        rig.sync(), rig.engine.rest()
        assert rig.sends_only_the_adapter() and 1e-4 < rig.gap() < 0.05
        rig.model.requires_grad_(True)
        rig.update(), rig.sync()
        assert rig.gap() < 0.05
    log = (tmp_path / "vllm.log").read_text()
    assert "Using V2 Model Runner" in log and "Head: torch.float32\n" in log and "'max_num_seqs': 3" in log


def test_an_fp8_engine_rounds_its_base_once_and_follows_the_adapter(tmp_path, monkeypatch):
    like_a_gpu(monkeypatch)
    model, processor = tiny.build("qwen3")
    rig = Rig(with_lora(model), processor, tmp_path, dtype="bfloat16", quantization="fp8")
    with closing(rig.engine):
        assert 0.01 < rig.gap() < 0.1
        roundings = (tmp_path / "vllm.log").read_text().count("Rounded to FP8")
        rig.update()
        assert rig.gap() > 0.3
        assert rig.sends_only_the_adapter() and rig.gap() < 0.1
    assert (tmp_path / "vllm.log").read_text().count("Rounded to FP8") == roundings > 0


def test_smolvlm_with_tiles_smaller_than_its_encoder_and_an_adapter_on_it(tmp_path):
    model, processor = tiny.build("smolvlm", vision={"image_size": 128})
    rig = Rig(with_lora(model, encoder=True), processor, tmp_path, max_pixels=32 * 32, several_turns=True)
    with closing(rig.engine):
        check_follows_updates(rig)
        assert rig.sends_only_the_adapter()
        rig.model.requires_grad_(True)
        check_follows_updates(rig)


def test_smolvlm2_with_tiled_images_falls_back_to_shared_memory_where_nccl_fails(tmp_path, monkeypatch, caplog):
    rig = Rig(*tiny.build("smolvlm2"), tmp_path, max_restarts=0, **WITH_VIDEO)
    monkeypatch.setattr(rig.fleet, "best_route", lambda device: NCCL)
    monkeypatch.setattr(
        "vlm_grpo.engines.vllm.fleet.NcclSender", lambda workers, device: Mock(port=None, send=lambda flat: None)
    )
    with closing(rig.engine):
        check_follows_updates(rig)
        assert video_gaps(rig).max() < 1e-4
    assert "through shared memory in place of NCCL" in caplog.text
    first, second = re.findall("Compile cache key: (.*)", (tmp_path / "vllm.log").read_text())
    assert first == second


def test_a_tied_text_model_over_two_tensor_parallel_workers_that_leave_no_shared_memory(tmp_path):
    text = {"tie_word_embeddings": True, "num_key_value_heads": 2}
    model, processor = tiny.build("mistral", text)
    rig = Rig(with_lora(model), processor, tmp_path, tensor_parallel_size=2)
    with closing(rig.engine):
        assert "lm_head.weight" not in check_follows_updates(rig)[0] and rig.sends_only_the_adapter()
        rig.model.requires_grad_(True)
        check_follows_updates(rig)
        [engine] = engine_processes()
        processes = [engine, *engine.children()]
        for process in processes:
            process.terminate()  # as a scheduler does to the whole job
        assert rig.gap() < 1e-4 and engine_processes() == [engine]
        mapped = {Path(region.path) for process in processes for region in process.memory_maps()}
        shared = [path for path in mapped if path.parent == Path("/dev/shm") and path.exists()]
    assert shared and not any(path.exists() for path in shared)
    assert len(processes) >= 3 and not any(map(is_alive, processes))
