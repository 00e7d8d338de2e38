"""Rows with videos, for an engine that a test has started anyway."""

import torch

from tests import tiny
from tests.engines.driving import generate

WITH_VIDEO = {"max_videos": 2, "max_model_length": 1024}  # for `Rig`


def large_video():
    """For Qwen3-VL, 4,160 tokens: more than a step of vLLM holds by default on a CPU."""
    return tiny.example(videos=[tiny.noise_video(0, (832, 640), frames=16, total_pixels=16 * 832 * 640)])


@torch.no_grad()
def video_gaps(rig, *more):
    """For each token, the difference between the engine's log-prob and that of the trainer's inputs."""
    # The last has the frames of the first at another rate, so nothing that the engine has cached may serve it.
    examples = [*tiny.video_examples(), tiny.example("What happens?", videos=[tiny.noise_video(0, fps=1.9)])]
    prompts = [rig.family.encode(example) for example in (*examples, *more)]
    gaps = []
    for group in generate(rig.engine, prompts, rig.sampling, range(len(prompts))):
        for drawn in group.completions:
            inputs = rig.family.collate([group.prompt.continued(drawn.turns)])
            logits = rig.model(**inputs).logits[0, len(group.prompt.ids) - 1 : -1] / rig.sampling.temperature
            logits[:, list(rig.sampling.banned_ids)] = -torch.inf
            policy_logps = logits.log_softmax(-1)[range(len(drawn.ids)), drawn.ids]
            gaps.append((policy_logps - torch.tensor(drawn.rollout_logps)).abs())
    return torch.cat(gaps)
