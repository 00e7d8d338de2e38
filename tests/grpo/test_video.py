"""Training on files of video, with image and text rows in the same batch."""

import pytest
import torch
from datasets import Dataset

from data_tools.first_color import write_video
from tests import tiny
from tests.checkpoints.test_resume import RUN, Terminate
from tests.training.fixtures import GROUP, assert_close, gradients, history, make_trainer

pytestmark = pytest.mark.slow

SAMPLED = {"rollout_func": None}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    first, second, image = (str(folder / name) for name in ("first.mp4", "second.mp4", "image.png"))
    write_video(first, [tiny.noise_image(number, (64, 32)) for number in range(8)], fps=0.7)
    write_video(second, [tiny.noise_image(number, (40, 70)) for number in range(5)], fps=3)
    tiny.noise_image(0).save(image)
    cells = [
        ("<video>What happens?", [first], []),
        ("Is <image> in <video>?", [second], [image]),
        ("<image>What is it?", [], [image]),
        ("Add 2 and 3.", [], []),
    ]
    return Dataset.from_list([{"problem": q, "videos": v, "images": i, "solution": "1"} for q, v, i in cells])


@pytest.mark.parametrize(("kind", "frozen"), [("qwen2_5_vl", False), ("qwen3_vl", True), ("smolvlm2", False)])
def test_the_gradient_equals_that_of_padded_rows(tiny_model, tmp_path, rows, kind, frozen):
    flags = {"rows": rows, "keywords": SAMPLED, "beta": 0.1, "freeze_vision_tower": frozen, "max_completion_length": 5}
    shared, padded = (make_trainer(tiny_model(kind), tmp_path / str(s), share_prompt=s, **flags) for s in (True, False))
    found = gradients(shared)
    assert_close(found, gradients(padded))
    assert frozen != any("vis" in name and gradient.any() for name, gradient in found[0].items())
    assert history(shared, "rollout/logp_gap")[0] < 1e-4


def test_a_run_that_resumes_with_unused_video_rollouts_equals_an_uninterrupted_one(tiny_model, tmp_path, rows):
    def trained(name, callbacks=None, **flags):
        flags |= {"max_steps": 4, "per_device_train_batch_size": 2 * GROUP, "steps_per_generation": 2}
        flags |= {"max_completion_length": 5, "keywords": SAMPLED | {"callbacks": callbacks}}
        trainer = make_trainer(
            tiny_model("qwen2_5_vl"), tmp_path / name, rows=rows, **RUN | flags | {"num_iterations": 2}
        )
        trainer.train()
        return trainer

    whole = trained("whole")
    assert trained("parts", [Terminate()]).state.global_step == 3
    resumed = trained("parts", resume_from_checkpoint="auto")
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))
    assert history(resumed, "loss") == history(whole, "loss")
