"""One real engine, shared by all of these tests."""

from dataclasses import replace

import psutil
import pytest

from tests import tiny
from tests.engines.driving import generate
from tests.engines.vllm.rig import Rig, drawn_ids, engine_processes, needs_vllm, wait_until
from vlm_grpo.engines.vllm.buckets import chain, pack
from vlm_grpo.engines.vllm.fleet import Fault
from vlm_grpo.engines.vllm.messages import Request
from vlm_grpo.engines.vllm.weights import PolicyWeights
from vlm_grpo.errors import EngineError

pytestmark = [needs_vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    settings = {"max_pixels": 50_000, "max_images": 2, "with_support": True}
    rig = Rig(*tiny.build("qwen2_vl"), tmp_path_factory.mktemp("engine"), **settings)
    rig.sync()
    yield rig
    rig.engine.close()


def test_log_probs_are_the_policys_with_no_one_and_two_images(rig):
    rollouts = rig.generate()
    assert [rollout.prompt for rollout in rollouts] == rig.prompts
    assert [(len(rollout.completions), rollout.version) for rollout in rollouts] == [(2, rig.version)] * 4
    assert rig.gap(rollouts) < 1e-4


def test_awkward_prompts_are_read_as_the_trainer_reads_them(rig):
    assert rig.gap(rig.awkward_rollouts()) < 1e-4


def test_a_change_to_the_tower_alone_shows_as_a_gap_until_it_is_synced(rig):
    rig.generate()  # fills the engine's caches
    rig.update(only="visual")
    stale = rig.generate()
    assert stale[0].version == rig.version - 1 and rig.gap(stale) > 0.01
    rig.sync()
    assert rig.gap() < 1e-4


def test_only_what_is_trained_is_sent_with_the_rest_of_its_fused_layer(rig):
    try:
        for name, parameter in rig.model.named_parameters():
            parameter.requires_grad_(name.endswith("layers.1.self_attn.k_proj.bias"))
        for _ in range(2):  # what was trained at the last sync may have changed since, so it goes once more
            rig.update()
            sent = rig.sync()
    finally:
        rig.model.requires_grad_(True)
    layer = "model.language_model.layers.1.self_attn"
    assert sent == {f"{layer}.{part}_proj.{kind}" for part in "qkv" for kind in ("weight", "bias")}
    assert rig.gap() < 1e-4
    assert rig.sync() == set()


def test_a_prompts_completions_follow_its_seed_and_not_its_batch(rig):
    together = drawn_ids(rig.generate())
    assert drawn_ids(generate(rig.engine, rig.prompts[::-1], rig.sampling, [3, 2, 1, 0])) == together[::-1]
    assert drawn_ids(generate(rig.engine, rig.prompts[1:2], rig.sampling, [1])) == together[1:2]
    groups = drawn_ids(generate(rig.engine, rig.prompts[:1] * 2, rig.sampling, [7, 8]))
    assert len({tuple(ids) for group in groups for ids in group}) == 4


def test_banned_tokens_are_never_drawn_and_a_stop_token_ends_a_completion(rig):
    banned = tuple(range(3, len(rig.family.tokenizer)))
    drawn = [
        one
        for rollout in rig.generate(n=8, max_tokens=3, stop_ids=(2,), banned_ids=banned)
        for one in rollout.completions
    ]
    assert {token for one in drawn for token in one.ids} == {0, 1, 2}
    assert all(2 not in one.ids[:-1] and len(one.rollout_logps) == len(one.ids) for one in drawn)
    assert {(one.truncated, one.ids[-1] == 2) for one in drawn} == {(True, False), (False, True)}
    assert all(len(one.ids) == 3 for one in drawn if one.truncated)


def test_greedy_decoding_takes_the_likeliest_token(rig):
    greedy = drawn_ids(rig.generate(temperature=0))
    assert greedy == drawn_ids(rig.generate(top_k=1)) == drawn_ids(rig.generate(top_p=1e-6))
    assert greedy == drawn_ids(rig.generate(min_p=1.0)) != drawn_ids(rig.generate())


def test_with_top_k_and_top_p_the_log_probs_are_the_policys_over_the_tokens_that_were_left(rig):
    groups = rig.generate(top_k=40, top_p=0.5, with_support=True)
    sizes = {size for group in groups for one in group.completions for size in (one.support_ids >= 0).sum(1).tolist()}
    assert max(sizes) < 40 and rig.gap(groups) < 1e-4
    assert rig.gap(rig.generate(top_k=40, top_p=0.5)) > 1  # against the whole vocabulary


def test_no_prompts_give_no_rollouts(rig):
    assert generate(rig.engine, [], rig.sampling, []) == []


def test_the_engine_draws_while_the_trainer_does_something_else_and_keeps_each_batch_apart(rig):
    alone = drawn_ids(rig.generate())
    first = rig.engine.submit(rig.prompts, rig.sampling, range(4))
    wait_until(lambda: len(rig.fleet.folders[0].names("group")) == 4)
    second, third = (rig.engine.submit(rig.prompts, rig.sampling, range(4)) for _ in range(2))
    rig.update(), rig.sync()  # which waits for the open batch
    for tickets in (third, first, second):
        groups = rig.engine.collect(tickets)
        assert drawn_ids(groups) == alone and {group.version for group in groups} == {rig.version - 1}


@pytest.mark.parametrize("recompute", [True, False])
def test_new_weights_in_mid_completion_stamp_each_token_and_new_requests_use_no_old_cache(rig, recompute):
    long_prompt = rig.family.encode(tiny.example("Look. " * 25, [tiny.noise_image(3, (196, 196))]))  # whole blocks
    flow, prompts = rig.flow(recompute), [long_prompt, *rig.prompts[1:]]
    tickets, old = rig.update_in_mid_completion(flow, prompts, tokens=160)
    fresh = generate(flow, prompts, rig.sampling, range(4))  # as validation does, beside the running requests
    assert {group.version for group in fresh} == {rig.version} and rig.gap(fresh) < 1e-4
    groups = flow.collect(tickets)
    assert groups[0].version == rig.version - 1 and groups[0].completions[0].turns[0].versions[-1] == rig.version
    assert rig.stamped_gap(groups, old) < 1e-4 if recompute else rig.stamped_gap(groups, old) > 1e-3
    rig.update(), rig.sync()  # which ends the flow


def test_a_flowing_engine_hands_back_a_short_group_while_a_long_one_runs(rig):
    flow = rig.flow(recompute=False)
    long = flow.submit(rig.prompts[:1], replace(rig.sampling, max_tokens=300, stop_ids=()), [0])
    flow.collect(flow.submit(rig.prompts[1:2], rig.sampling, [0]))
    assert list(flow.engine.jobs) == long
    assert len(flow.collect(long)[0].completions[0].ids) == 300
    rig.update(), rig.sync()


def test_the_engine_listens_on_loopback_only(rig):
    [process] = engine_processes()
    listening = {found.laddr.ip for found in process.net_connections() if found.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1", "::1"}


# The trainer closes an engine that refuses a call. These go below it, to keep the engine for the next test.


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda prompt: {"ids": prompt.ids[:5] + prompt.ids[6:]}, "reads Row 0 as .* differ from token 5 on"),
        (lambda prompt: {"ids": [1] * 510}, "Row 0: 510 prompt tokens and up to 6 more are over its context of 512"),
        (lambda prompt: {"images": prompt.images * 3}, "cannot take Row 0: .*2 image"),
    ],
)
def test_a_prompt_that_the_engine_would_read_differently_is_refused(rig, fault, message):
    prompt, fleet = rig.prompts[0], rig.fleet
    request = Request("Row 0", prompt.ids, prompt.engine_ids, prompt.images, rig.sampling, 0)
    fleet.folders[0].put("request", "0.0", replace(request, **fault(prompt)))
    with pytest.raises(Fault, match=message) as raised:
        fleet.call("generate")
    assert raised.value.reply.refused


def test_a_sync_is_refused_if_it_is_incomplete_or_holds_a_stranger_or_fails_its_checksum(rig):
    fleet, weights = rig.fleet, PolicyWeights(rig.model)
    name = "model.language_model.layers.0.self_attn.q_proj.weight"
    tensor = rig.model.get_parameter(name)
    bucket, flat = pack({name: tensor}, weights.dtype)
    fleet.call("begin_sync")
    fleet.send_bucket(bucket, flat)
    fleet.wait()
    with pytest.raises(Fault, match="checksum"):
        fleet.call("finish_sync", 99, 0)
    with pytest.raises(Fault, match="k_proj.bias and 4 more, which the sync left out"):
        fleet.call("finish_sync", 99, chain(0, bucket))
    fleet.send_bucket(*pack({"model.visual.stranger.weight": tensor}, weights.dtype))
    with pytest.raises(Fault, match="model.visual.stranger.weight"):
        fleet.wait()
    with pytest.raises(EngineError, match="holds no weights"):  # and this closes it
        rig.generate()
    assert engine_processes() == []
