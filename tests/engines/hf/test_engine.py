from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests import tiny
from vlm_grpo.engines.base import Job
from vlm_grpo.engines.hf import cache as hf_cache
from vlm_grpo.engines.hf.engine import TransformersEngine, generate_plainly
from vlm_grpo.engines.hf.sampler import Row, Sampler
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.families.layers import Layer
from vlm_grpo.packing import features
from vlm_grpo.records import Example, Sampling

SEEDS = [1, 2, 3, 4]


def setup(folder, kind):
    family = family_from_pretrained(folder)
    prompts = [family.encode(example) for example in tiny.mixed_examples(kind != "text")]
    # Many stop tokens, so that rows finish at different steps.
    sampling = Sampling(3, 14, tuple(range(20)), family.banned_ids, temperature=0.7)
    return tiny.load(folder), family, prompts, sampling


def assert_same(rollouts, groups):
    for rollout, group in zip(rollouts, groups, strict=True):
        for found, wanted in zip(rollout.completions, group, strict=True):
            assert (found.ids, found.truncated) == (wanted.ids, wanted.truncated)
            assert found.rollout_logps == pytest.approx(wanted.rollout_logps, abs=1e-5)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [*tiny.FAMILIES, "smolvlm2"])
def test_the_shared_cache_draws_what_generate_draws(tiny_model, kind, frozen, monkeypatch):
    monkeypatch.setattr(hf_cache, "GROWTH", 4)
    model, family, prompts, sampling = setup(tiny_model(kind), kind)
    wanted = generate_plainly(model, family, prompts, sampling, SEEDS)
    assert_same(TransformersEngine(model, family, frozen_tower=frozen).sample(prompts, sampling, SEEDS), wanted)
    assert {completion.truncated for group in wanted for completion in group} == {True, False}
    assert bool(prompts[0].cache) == (frozen and kind != "text")


@pytest.mark.parametrize(("room", "second_calls"), [(2**20, 0), (0, 1)])
def test_a_frozen_encoder_reads_a_picture_once_while_there_is_room(tiny_model, monkeypatch, room, second_calls):
    monkeypatch.setattr(features, "MEMORY_BYTES", room)
    model, family, _, sampling = setup(tiny_model(), "qwen2_vl")
    engine, calls = TransformersEngine(model, family, frozen_tower=True), []
    family.tower(model)[0].register_forward_hook(lambda *_: calls.append(1))

    def encoder_calls(seed):
        picture = replace(tiny.mixed_examples(True)[0], images=[tiny.noise_image(seed, (56, 56))])
        wanted = generate_plainly(model, family, [family.encode(picture)], sampling, [1])
        calls.clear()
        assert_same(engine.sample([family.encode(picture)], sampling, [1]), wanted)
        return len(calls)

    assert [encoder_calls(0), encoder_calls(0), encoder_calls(1)] == [1, second_calls, 1]
    engine.close()
    assert encoder_calls(0) == 1


def test_a_completion_does_not_depend_on_the_rest_of_the_batch(tiny_model):
    model, family, prompts, sampling = setup(tiny_model("text"), "text")
    prompts[2] = family.encode(Example(0, "Row 0", "a"))
    sampling = replace(sampling, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.3)
    engine = TransformersEngine(model, family)
    alone = [engine.sample([prompt], sampling, [seed])[0] for prompt, seed in zip(prompts, SEEDS, strict=True)]
    assert_same(engine.sample(prompts, sampling, SEEDS), [rollout.completions for rollout in alone])


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_5", "gemma4"])
def test_equal_beginnings_are_computed_once_and_each_completion_is_drawn_for_itself(tiny_model, kind, monkeypatch):
    monkeypatch.setattr(hf_cache, "GROWTH", 4)
    model, family, prompts, _ = setup(tiny_model(kind), kind)
    banned = tuple(range(3, len(family.tokenizer)))
    sampling = Sampling(12, 9, (2,), banned, repetition_penalty=1.5)
    wanted, tokens = generate_plainly(model, family, prompts, sampling, SEEDS), []
    model.get_decoder().norm.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].size(1)))
    groups = TransformersEngine(model, family).sample(prompts, sampling, SEEDS)
    assert_same(groups, wanted)
    beginnings = {}  # each is one row in one step, and gives each next token one log-prob, to the last bit
    for number, one in ((number, one) for number, group in enumerate(groups) for one in group.completions):
        for at, (token, logp) in enumerate(zip(one.ids, one.rollout_logps, strict=True)):
            assert beginnings.setdefault((number, *one.ids[:at]), {}).setdefault(token, logp) == logp
    assert sum(tokens) == sum(len(prompt.ids) - 1 for prompt in prompts) + len(beginnings)
    assert len(beginnings) < 0.7 * sum(len(one.ids) for group in groups for one in group.completions)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_attention_scores_lose_nothing_to_half_precision(dtype):
    """A large bias on every key, as in Qwen2, leaves the softmax as it was and the scores near 100,000."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(9, 1, 64) for _ in range(3))
    query[..., 0] = key[..., 0] = 1024
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    cache = hf_cache.GroupCache([Layer(None)], [8], torch.device("cpu"))
    cache.shared[0], cache.max_tokens = [part[None, :8].transpose(1, 2) for part in (key.float(), value)], 4
    cache.seat([0], 1)
    wanted = (query[8].double() @ key[:, 0].double().T * 0.125).softmax(-1) @ value[:, 0].double()
    torch.testing.assert_close(
        cache.decode(0, query[8:], key[8:], value[8:], 0.125, 0.0)[0].double(), wanted, atol=0.03, rtol=0
    )


def test_tokens_follow_the_softmax_and_a_banned_one_never_comes():
    sampling = Sampling(20_000, 1, (), banned_ids=(0, 4), temperature=0.5)
    logits = torch.tensor([50.0, 0.0, 0.5, 1.0, 50.0])
    row = Row.of(0, Job(None, sampling, 0))
    row.uniforms[:2, 0] = 0.0, 1.0
    [draws] = Sampler(sampling, torch.device("cpu")).draw(logits[None], [row])
    counts = Counter(token for token, _ in draws)
    assert sorted(counts) == [1, 2, 3]
    assert [counts[n] / 20_000 for n in (1, 2, 3)] == pytest.approx((logits[1:4] * 2).softmax(0).tolist(), abs=0.01)


def test_greedy_decoding_with_a_penalty_equals_transformers_own(tiny_model):
    model, family, prompts, _ = setup(tiny_model("text"), "text")
    sampling = Sampling(1, 12, (), temperature=0, repetition_penalty=1.5)
    [rollout] = TransformersEngine(model, family).sample(prompts[:1], sampling, [0])
    wanted = model.generate(torch.tensor([prompts[0].ids]), max_new_tokens=12, repetition_penalty=1.5)
    assert rollout.completions[0].ids == wanted[0, -12:].tolist()


def test_each_ticket_gets_its_own_group_whatever_else_is_open(tiny_model):
    model, family, prompts, sampling = setup(tiny_model("text"), "text")
    engine = TransformersEngine(model, family)
    jobs = [
        (prompts[0], sampling, 1),
        (prompts[1], replace(sampling, n=1, temperature=0), 2),
        (prompts[2], sampling, 3),
    ]
    tickets = [engine.submit(*job) for job in jobs]
    groups = engine.poll()
    alone = [engine.sample([prompt], how, [seed])[0].completions for prompt, how, seed in jobs]
    assert_same([groups[ticket] for ticket in tickets], alone)
    assert engine.poll() == {}
