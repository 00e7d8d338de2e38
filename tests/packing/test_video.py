"""Video, image and text rows in one batch: the shared prompt against padded rows, and against `generate`."""

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from tests import tiny
from tests.engines.hf.test_engine import SEEDS, assert_same
from vlm_grpo.engines.hf.engine import TransformersEngine, generate_plainly
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.packing.features import cache_features, lacking_features
from vlm_grpo.packing.hooks import segmented_tower
from vlm_grpo.packing.layout import Piece
from vlm_grpo.packing.logps import packed_scores, padded_scores
from vlm_grpo.records import Completion, Sampling

pytestmark = pytest.mark.parametrize("kind", tiny.VIDEO_KINDS)


def opened(folder):
    family = family_from_pretrained(folder)
    return tiny.load(folder), family, [family.encode(example) for example in tiny.video_examples()]


def test_log_probs_equal_padded_rows_with_one_call_of_the_tower_or_with_its_cached_features(tiny_model, kind):
    model, family, prompts = opened(tiny_model(kind))
    add_fused_lm_head(model)
    rows = [Completion.of(ids, None, truncated=False) for ids in ([5, 6, 7], [*range(9, 20)])]
    pieces, calls = [Piece(prompt, rows) for prompt in prompts], []
    family.tower(model)[0].register_forward_hook(lambda *_: calls.append(1))

    @torch.no_grad()
    def logps(run):
        with run(model, model, family, pieces) as scores:
            return scores.logps

    wanted = logps(padded_scores)
    with segmented_tower(model, family):
        torch.testing.assert_close(logps(packed_scores), wanted, rtol=0, atol=2e-5)
        assert len(calls) == 2  # so under ZeRO-3 the ranks stay in step, whatever their rows hold
        cache_features(model, family, lacking_features(prompts))
    for run in (packed_scores, padded_scores):
        torch.testing.assert_close(logps(run), wanted, rtol=0, atol=2e-5)
    assert len(calls) == 2 + 3


def test_the_engine_samples_what_generate_does(tiny_model, kind):
    model, family, prompts = opened(tiny_model(kind))
    sampling = Sampling(2, 5, tuple(range(20)), family.banned_ids, temperature=0.7)
    wanted = generate_plainly(model, family, prompts, sampling, SEEDS)
    assert_same(TransformersEngine(model, family).sample(prompts, sampling, SEEDS), wanted)
