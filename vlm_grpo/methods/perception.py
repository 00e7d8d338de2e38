"""The perception term of PAPO: a reward for answers that change when most of the picture is taken away."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.errors import ConfigError
from vlm_grpo.grpo.batches import MicroBatch, Trajectories, Trajectory
from vlm_grpo.grpo.learner import Scoring
from vlm_grpo.grpo.loss import LossFunc, TokenBatch
from vlm_grpo.grpo.passes import Passes
from vlm_grpo.packing.logps import TokenScores
from vlm_grpo.records import Prompt

PATCH, BLACKENED, LARGEST_KL = 14, 0.6, 10.0  # the authors' side in pixels, share of the patches, and limit per token


@dataclass
class Perception:
    """The masked copy of a prompt goes through the model beside it, with the same completions."""

    passes: Passes
    _masked: dict[Prompt, Prompt] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.passes.family.has_tower:
            raise ConfigError("perception_coef needs a vision-language model, and this one reads only text. Drop it.")
        self.passes.copies = 2

    def prepare(self, groups: Sequence[Trajectories], step: int) -> None:
        prompts = (rows[0].prompt for rows in groups)
        self._masked = {prompt: self._mask(prompt, step) for prompt in prompts if prompt.vision}
        self.passes.cache_features([self._copies(rows) for rows in groups if rows[0].prompt.vision])

    @contextmanager
    def scores(self, run: Scoring, batch: MicroBatch) -> Iterator[TokenScores]:
        copies = [list(map(self._copies, part)) for part in batch.parts if part[0][0].prompt.vision]
        seen = [bool(row.prompt.vision) for row in batch.rows for _ in row.loss_mask]
        with run(replace(batch, parts=batch.parts + copies)) as both:
            scores, has_copy = both.at(slice(len(seen))), torch.tensor(seen, dtype=torch.bool, device=both.logps.device)
            masked_logps = scores.logps.detach().masked_scatter(has_copy, both.logps[len(seen) :])
            yield replace(scores, extras=scores.extras | {"masked_logps": masked_logps, "has_picture": has_copy})
        self.passes.meter.tokens["policy"] += self.passes.tokens(replace(batch, parts=copies))

    def loss(self, inner: LossFunc, batch: TokenBatch) -> Tensor:
        masked_logps, has_picture = batch.extras["masked_logps"], batch.extras["has_picture"]
        difference = (masked_logps - batch.policy_logps).clamp(-20, 20)
        kl = (difference.exp() - difference - 1).clamp(max=LARGEST_KL)
        batch.log("perception/kl", kl[has_picture])
        entropies = -batch.policy_logps - masked_logps  # of both passes, estimated from the sampled tokens
        term = batch.args.perception_entropy_coef * entropies - batch.args.perception_coef * kl
        return inner(batch) + term * has_picture

    def _copies(self, rows: Trajectories) -> Trajectories:
        return [Trajectory(self._masked[row.prompt], row.completion, row.loss_mask) for row in rows]

    def _mask(self, prompt: Prompt, step: int) -> Prompt:
        """The mask depends on neither the rank nor the order, so a resume draws the same."""
        family, example = self.passes.family, prompt.example
        rng = np.random.default_rng([self.passes.args.seed, step, example.index])
        images = [blackened(image, rng) for image in prompt.images]
        if not prompt.clips:
            return replace(prompt, vision=family.vision_of(example, images), cache={})
        if len(images) > len(example.images):
            raise ConfigError("perception_coef cannot mask a video beside an image from `reset`. Drop it.")
        videos = [
            _MaskedVideo(video, clip.frames, rng) for video, clip in zip(example.videos, prompt.clips, strict=True)
        ]
        return replace(prompt, vision=family.encode(replace(example, images=images, videos=videos)).vision, cache={})


def blackened(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    kept = rng.random((-(-image.height // PATCH), -(-image.width // PATCH))) >= BLACKENED
    pixels = kept.repeat(PATCH, 0).repeat(PATCH, 1)[: image.height, : image.width]
    return Image.fromarray(np.asarray(image) * pixels[..., None])


@dataclass
class _MaskedVideo:
    """All frames get one mask, or the model could see in one what another hides."""

    video: Any
    frames: list[Image.Image]
    rng: np.random.Generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self.video, name)

    def sample(self, *_: Any) -> list[Image.Image]:
        seed = self.rng.integers(1 << 32)
        return [blackened(frame, np.random.default_rng(seed)) for frame in self.frames]
