"""Unused episodes in a checkpoint."""

import io
from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.packing import episodes
from tests.training.fixtures import make_trainer, stock_rows
from tests.training.scripts import look, mixed_turns, save_with_tools, scripted
from vlm_grpo.checkpoints.progress import dump_completion, load_completion
from vlm_grpo.records import Completion, Crop, ToolCall


@pytest.mark.parametrize("name", ["qwen2_5_vl", "smolvlm", "gemma4", "internvl", "llava_onevision", "mistral"])
def test_an_episode_comes_back_whole_from_a_file(name):
    family, example = episodes.built(name)[1], tiny.example()
    first, *rest = episodes.episode(family, example, 2, replies=2).turns
    reply = replace(first.reply, media=[replace(media, crop=Crop(0, (1, 2, 30, 40))) for media in first.reply.media])
    first = replace(first, reply=reply, versions=[7] * len(first.ids), calls=(ToolCall("f", {"x": [1]}, True, "no"),))
    stored = Completion([first, *rest], False, [{"role": "tool"}], "turns", 0.5, "Game", {"score": 3}, lambda: None)
    torch.save(dump_completion(stored), file := io.BytesIO())
    loaded = load_completion(torch.load(io.BytesIO(file.getvalue()), weights_only=True), family, example)

    def less_replies(completion):
        return replace(completion, turns=[replace(turn, reply=None) for turn in completion.turns])

    assert less_replies(loaded) == less_replies(stored) and loaded.environment is None
    assert [vars(media) for media in loaded.media] == [vars(media) for media in stored.media]
    for found, wanted in zip(loaded.replies, stored.replies, strict=True):
        assert (found.ids, found.engine_ids) == (wanted.ids, wanted.engine_ids)
        torch.testing.assert_close([found.vision, found.positions], [wanted.vision, wanted.positions], rtol=0, atol=0)


class SameForAll:
    def reset(self, group_seed, **_):
        return [{"type": "image", "image": tiny.noise_image(group_seed, (64, 96))}]


class OwnForEach:
    def reset(self, episode_seed, **_):
        return [{"type": "image", "image": tiny.noise_image(episode_seed, (64, 96))}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_with_tools("qwen3_vl", tmp_path_factory.mktemp("tools"))


@pytest.mark.slow
@pytest.mark.parametrize(("environment", "frozen"), [(None, True), (SameForAll, False), (OwnForEach, False)])
def test_a_resume_inside_a_rollout_plays_no_episode_again_and_is_exact(model, tmp_path, environment, frozen):
    def train(name, turns, **flags):
        flags |= {"max_steps": 2, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1, "beta": 0.1}
        flags |= {"rows": stock_rows(rows=[0, 2]), "per_device_train_batch_size": 6, "max_completion_length": 400}
        keywords = {"rollout_func": None, "tools": [look], "environment_factory": environment}
        trainer = make_trainer(model, tmp_path / name, keywords=keywords, freeze_vision_tower=frozen, **flags)
        with scripted(trainer, turns):
            trainer.train()
        return trainer.model.state_dict()

    whole = train("whole", mixed_turns("qwen3_vl"))
    checkpoint = tmp_path / "whole" / "checkpoint-1"
    resumed = train("resumed", lambda *_: pytest.fail("it sampled again"), resume_from_checkpoint=str(checkpoint))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not torch.equal(whole["lm_head.weight"], tiny.load(checkpoint).lm_head.weight)
