"""Stock vLLM gives an export of each family the trainer's tokens and log-probs."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.engines.vllm.rig import needs_vllm, with_lora
from tests.engines.vllm.test_models import BF16
from vlm_grpo.cli import main
from vlm_grpo.engines.vllm.launch import engine_environment
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.records import Turn

pytestmark = [needs_vllm, pytest.mark.slow]

SMALL, LARGE = (84, 56), (300, 200)
# The run's max_pixels and an image's size. It is small where we scale it before the processor does.
CASES = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "glm4v"], (10_000, LARGE)),
    "smolvlm": (96 * 96, LARGE),  # below its tile
    "smolvlm2": (128 * 128, LARGE),
    "gemma4": (70 * 16 * 16, SMALL),  # a budget of 70 tokens, where its config says 280
    **dict.fromkeys(["gemma3", "internvl", "llava_onevision"], (10_000, SMALL)),
}


def export(kind, folder):
    """Returns the policy and the family that the run would have had."""
    text, vision = BF16["text"] if kind == "qwen3_5" else None, {"image_size": 128} if kind == "smolvlm" else None
    model, processor = tiny.build(kind, text, vision)
    if kind == "smolvlm":
        processor.image_processor.max_image_size = {"longest_edge": 128}
    if kind == "gemma4":
        processor.image_processor.max_soft_tokens = model.config.vision_config.default_output_length = 280
    model.save_pretrained(folder / "base"), processor.save_pretrained(folder / "base")
    family = family_from_pretrained(str(folder / "base"), max_pixels=CASES[kind][0])
    policy = with_lora(tiny.load(folder / "base"), init_lora_weights=False, lora_alpha=1).eval()
    policy.save_pretrained(folder / "run"), family.processor.save_pretrained(folder / "run")
    assert main(["export", str(folder / "run"), "--output", str(folder / "export")]) == 0
    return policy, family


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, runs, jobs = tmp_path_factory.mktemp("exports"), {}, {}
    for kind, (_, size) in CASES.items():
        runs[kind] = export(kind, folder / kind)
        parts = [{"type": "image_pil", "image_pil": tiny.noise_image(0, size)}, {"type": "text", "text": "What is it?"}]
        dtype = "bfloat16" if kind == "qwen3_5" else "float32"
        jobs[kind] = str(folder / kind / "export"), dtype, [[{"role": "user", "content": parts}]]
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    command = [sys.executable, "-P", Path(__file__).with_name("stock.py"), folder / "jobs", folder / "results"]
    done = subprocess.run(command, env=engine_environment([], folder), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return {kind: (*runs[kind], *found) for kind, [found] in pickle.loads((folder / "results").read_bytes()).items()}


@pytest.mark.parametrize("kind", CASES)
@torch.no_grad()
def test_an_export_is_served_as_it_was_trained(served, kind):
    policy, family, prompt_ids, drawn = served[kind]
    prompt = family.encode(tiny.example(images=[tiny.noise_image(0, CASES[kind][1])]))
    ids, served_logps = zip(*drawn, strict=True)
    assert prompt_ids == prompt.ids
    inputs = family.collate([prompt.continued([Turn(list(ids), None)])])
    for name in ["token_type_ids", "mm_token_type_ids"] * bool(family.whole_image_kinds):
        inputs.pop(name, None)  # vLLM's attention on a CPU is always causal
    policy_logps = policy(**inputs).logits[0, len(prompt.ids) - 1 : -1].log_softmax(-1)[range(len(ids)), list(ids)]
    assert policy_logps.tolist() == pytest.approx(served_logps, abs=0.05 if kind == "qwen3_5" else 1e-4)
