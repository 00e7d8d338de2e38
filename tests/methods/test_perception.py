from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.e2e.sharded_scenarios import video_rows
from tests.methods import plain
from tests.methods.test_teacher import Groups, save_teacher
from tests.training.fixtures import distance, gradients, history, make_trainer
from vlm_grpo.errors import ConfigError
from vlm_grpo.methods.perception import blackened


def test_whole_patches_are_blackened_and_the_rest_is_as_it_was():
    pixels = np.asarray(blackened(Image.new("RGB", (700, 420), (9, 9, 9)), np.random.default_rng(0)))
    patches = pixels.reshape(30, 14, 50, 14, 3).sum((1, 3, 4)) / (14 * 14 * 3)
    assert set(patches.flat) == {0, 9} and (patches == 0).mean() == pytest.approx(0.6, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("qwen2_vl", {}),
        ("qwen3_5", {"max_tokens_per_micro_batch": 150, "freeze_vision_tower": True}),
        ("smolvlm", {"share_prompt": False, "perception_entropy_coef": 0.0}),
    ],
)
def test_the_gradient_equals_a_plain_one(tiny_model, tmp_path, kind, flags):
    trainer = make_trainer(tiny_model(kind), tmp_path, perception_coef=5.0, learning_rate=0, **flags)
    trainer.add_callback(seen := Groups())
    [found], family, kls = gradients(trainer), trainer.family, []

    def token_losses(model, group, number):
        prompt, completion = replace(group.prompt, cache={}), group.completions[number]
        logps = plain.picked(*plain.log_probs(model, family, prompt, completion))
        if not prompt.images:
            return -group.advantages[number] * logps
        rng = np.random.default_rng([42, 0, group.example.index])
        masked = family.encode(replace(group.example, images=[blackened(image, rng) for image in prompt.images]))
        blind = plain.picked(*plain.log_probs(model, family, masked, completion))
        kls.append(kl := (blind - logps).exp() - (blind - logps) - 1)
        return -group.advantages[number] * logps - 5.0 * kl - trainer.args.perception_entropy_coef * (logps + blind)

    wanted = plain.gradient(trainer, seen.groups, token_losses)
    assert distance(found, {name: wanted[name] for name in found}) < 1e-5
    assert history(trainer, "perception/kl") == [pytest.approx(torch.cat(kls).mean().item(), rel=1e-2)]


@pytest.mark.slow
def test_video_with_a_teacher_too_has_the_gradient_of_padded_rows(tiny_model, tmp_path):
    flags = {"perception_coef": 5.0, "teacher_model_name_or_path": save_teacher(tiny_model(), tmp_path / "teacher")}
    flags |= {"rows": video_rows(tmp_path).select([0, 2]), "keywords": {"rollout_func": None}, "teacher_kl": "full"}
    shared, padded = (make_trainer(tiny_model(), tmp_path / str(on), share_prompt=on, **flags) for on in (True, False))
    assert distance(gradients(shared)[0], gradients(padded)[0]) < 1e-5 and history(shared, "perception/kl")[0] > 0


@pytest.mark.slow
def test_a_text_model_is_refused(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match="needs a vision-language model"):
        make_trainer(tiny_model("text"), tmp_path, perception_coef=0.01)
