"""A real engine follows each family's moving adapter and weights, and a withheld sync shows."""

from contextlib import closing

import pytest

from tests import tiny
from tests.engines.vllm.rig import Rig, needs_vllm, with_lora
from tests.engines.vllm.videos import WITH_VIDEO, large_video, video_gaps
from tests.packing.models import GEMMA4_MOE

pytestmark = [needs_vllm, pytest.mark.slow]

FLOAT32 = {"tolerance": 1e-4}
BF16 = {  # vLLM's CPU build runs delta nets in nothing else, and with no smaller heads
    "tolerance": 0.05,
    "dtype": "bfloat16",
    "text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
CASES = {
    "qwen3_5_moe": BF16 | {"tolerance": 0.1},  # rounding can send a token to another expert
    "qwen3_5_text": BF16,
    "gemma4_moe": FLOAT32 | {"kind": "gemma4", "text": GEMMA4_MOE},
    "glm4": FLOAT32 | {"text": {"head_dim": 64}},
    **dict.fromkeys(["gemma3_text", "gemma4_text"], FLOAT32),
    "qwen3_vl_moe": FLOAT32 | {"max_model_length": 4608},
    **dict.fromkeys(["qwen3_moe", "gemma3", "gemma4", "internvl", "llava_onevision", "glm4v"], FLOAT32),
}


@pytest.mark.parametrize("kind", CASES)
def test_the_engine_follows_the_weights(tmp_path, kind):
    settings = (WITH_VIDEO if kind in tiny.VIDEO_KINDS else {}) | CASES[kind]
    tolerance = settings.pop("tolerance")
    model, processor = tiny.build(settings.pop("kind", kind), settings.pop("text", None))
    rig = Rig(with_lora(model), processor, tmp_path, **settings)
    if not rig.family.vllm_takes_several_images:
        rig.prompts = [prompt for prompt in rig.prompts if len(prompt.images) < 2]
    with closing(rig.engine):
        rig.update(), rig.sync()  # the first sync loads one tensor at a time, and later ones a bucket
        is_merged = "moe" in kind or kind in ("glm4", "llava_onevision")
        assert rig.sends_only_the_adapter() != is_merged
        assert rig.gap() < tolerance
        rig.model.requires_grad_(True)
        rig.update()
        assert rig.gap() > 4 * tolerance
        rig.sync()
        assert rig.gap() < tolerance
        if rig.family.takes_video:
            gaps = video_gaps(rig, *[large_video()] if kind == "qwen3_vl_moe" else [])
            # In bf16, rounding can send a token to another expert. Frames out of order give a mean of about 0.1.
            assert gaps.mean() < 0.02 if "dtype" in settings else gaps.max() < tolerance
        if rig.family.whole_image_kinds:  # what the CPU build cannot judge
            rig.bidirectional_images = True
            rollouts = rig.generate()
            assert rig.gap([rollout for rollout in rollouts if not rollout.prompt.images]) < tolerance
            assert rig.gap(rollouts) > tolerance
