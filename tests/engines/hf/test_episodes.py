"""The Transformers engine on the turns of episodes."""

from dataclasses import replace
from itertools import count
from os.path import commonprefix

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from tests import tiny
from tests.engines.hf.test_engine import assert_same
from tests.packing import episodes
from vlm_grpo.engines.hf import cache, engine
from vlm_grpo.engines.hf import episodes as decoding
from vlm_grpo.engines.hf.engine import TransformersEngine, generate_plainly
from vlm_grpo.packing.layout import Piece
from vlm_grpo.packing.logps import packed_scores, padded_scores
from vlm_grpo.records import Example, Sampling

TURNS = 3


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(cache, "GROWTH", 4)
    monkeypatch.setattr(decoding, "SLICE", 2)


class Play:
    """Groups of two episodes. Each tool takes a few polls, so that turns join while others are half done."""

    def __init__(self, name, frozen=False, **sampling):
        self.model, self.family = episodes.built(name)
        examples = [*tiny.mixed_examples(self.family.has_tower)[1:3], Example(2, "Row 2", "a")]
        self.prompts = [self.family.encode(example) for example in examples]
        self.engine = TransformersEngine(self.model, self.family, frozen_tower=frozen)
        self.sampling = Sampling(2, 12, tuple(range(50)), self.family.banned_ids, temperature=0.7, **sampling)
        self.seeds, self.done, self.ended, self.tokens, self.most_seats = count(), [], [], 0, 0
        self.hook = self.model.get_input_embeddings().register_forward_hook(self._count)

    def run(self, delay=lambda seed: seed % 3):
        due, jobs = [(0, prompt, [], 2) for prompt in self.prompts], {}
        for now in range(2000):
            for _, prompt, turns, n in [entry for entry in due if entry[0] <= now]:
                job = prompt.continued(turns), replace(self.sampling, n=n, max_tokens=12 - len(turns)), next(self.seeds)
                jobs[self.engine.submit(*job)] = job
            due = [entry for entry in due if entry[0] > now]
            for ticket, group in self.engine.poll().items():
                self.done.append((job := jobs.pop(ticket), group))
                due += [(now + delay(job[2]), *entry, 1) for entry in self._answer(job, group)]
            if kept := self.engine.episodes:
                self.most_seats = max(self.most_seats, len(kept.parked) + kept.batch.members)
            if not due and not jobs:
                return self
        pytest.fail("the episodes never ended")

    def assert_as_generate_draws(self):
        self.hook.remove()
        for (prompt, sampling, seed), group in self.done:
            assert_same([group], generate_plainly(self.model, self.family, [prompt], sampling, [seed]))

    def tokens_if_each_is_read_once(self):
        """The first turns of a group share the steps in which they are still equal."""
        firsts = [[one.ids for one in group.completions] for _, group in self.done if len(group.completions) == 2]
        shared = sum(1 + len(commonprefix([ids[:-1] for ids in pair])) for pair in firsts)
        written = sum(len(whole.ids) for _, whole in self.ended)
        return sum(len(prompt.ids) - 1 for prompt in self.prompts) + written - shared

    def _answer(self, job, group):
        base, past = job[0].base, job[0].past
        for number, completion in enumerate(group.completions):
            if completion.truncated or len(past.turns) + 1 == TURNS:
                self.ended.append((base, replace(completion, turns=past.turns + completion.turns)))
                if sum(other is base for other, _ in self.ended) == 2:
                    self.engine.release(base)
            else:
                reply = episodes.reply(self.family, base.example, job[2] + number)
                yield base, [*past.turns, replace(completion.turns[0], reply=reply)]

    def _count(self, module, inputs, output):
        self.tokens += inputs[0].numel() if inputs[0].dim() == 2 else 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "smolvlm", "qwen3_5", "gemma3", "gemma4", "mistral"])
def test_every_turn_is_what_generate_draws_and_no_token_is_read_twice(name):
    play = Play(name, frozen=name in ("qwen3_5", "gemma4")).run()
    assert len(play.done) > 10 and play.tokens == play.tokens_if_each_is_read_once()
    kept = play.engine.episodes
    assert not (kept.prefixes or kept.parked or kept.batch.cache.shared or kept.batch.cache.own)
    play.assert_as_generate_draws()


@pytest.mark.parametrize(
    ("name", "weights", "mixed", "tolerance"),
    [
        ("qwen3_vl", torch.float32, False, 1e-5),
        ("llava", torch.float32, False, 1e-5),  # which cannot be packed
        ("qwen3_5", torch.float32, True, 0.05),
        ("qwen3_5", torch.bfloat16, True, 0.05),
    ],
)
def test_the_training_pass_finds_the_engines_log_probs_over_all_turns(name, weights, mixed, tolerance):
    play = Play(name)
    add_fused_lm_head(play.model.to(weights), temperature=0.7)
    run = packed_scores if play.engine.shared else padded_scores
    with torch.autocast("cpu", enabled=mixed), torch.no_grad():
        pieces = [Piece(prompt, [whole]) for prompt, whole in play.run().ended]
        with run(play.model, play.model, play.family, pieces) as scores:
            wanted = torch.tensor([value for _, whole in play.ended for value in whole.rollout_logps])
            torch.testing.assert_close(scores.allowed_logps, wanted, rtol=0, atol=tolerance)
    assert any(whole.media for _, whole in play.ended)


def test_episodes_with_the_same_first_turn_go_on_apart():
    play = Play("qwen3_5")
    play.sampling = replace(play.sampling, temperature=0, banned_ids=(*range(60, 256), *play.family.banned_ids))
    assert len(play.run().done) > 10 and play.tokens == play.tokens_if_each_is_read_once()
    play.assert_as_generate_draws()


def test_the_repetition_penalty_counts_earlier_turns():
    Play("mistral", repetition_penalty=3.0, top_k=100).run().assert_as_generate_draws()


def test_groups_wait_for_seats_and_are_still_read_once(monkeypatch):
    monkeypatch.setattr(engine, "MAX_ROWS", 4)
    monkeypatch.setattr(decoding, "PATIENCE", 1e9)
    play = Play("mistral").run()
    assert play.most_seats == 4 and play.tokens == play.tokens_if_each_is_read_once()


@pytest.mark.slow
def test_episodes_with_slow_tools_give_up_their_seats_and_are_read_again(monkeypatch):
    monkeypatch.setattr(engine, "MAX_ROWS", 2)
    monkeypatch.setattr(decoding, "PATIENCE", 0.0)
    play = Play("qwen3_5").run(delay=lambda seed: 200 if seed == 0 else 0)
    assert play.most_seats == 2 and play.tokens > play.tokens_if_each_is_read_once()
    assert [base for base, _ in play.ended[-2:]] == [play.prompts[0]] * 2  # the others did not wait for it
    play.assert_as_generate_draws()


def test_new_weights_never_continue_from_the_old_ones_keys():
    play = Play("mistral")
    prompt, sampling = play.prompts[0], replace(play.sampling, n=1, stop_ids=tuple(range(250)))
    ticket = play.engine.submit(prompt.continued([]), sampling, 0)
    [turn] = play.engine.poll()[ticket].completions[0].turns
    for weight in play.model.parameters():
        weight.data *= 1.5
    play.engine.version += 1
    longer = prompt.continued([replace(turn, reply=episodes.reply(play.family, prompt.example, 0))])
    ticket = play.engine.submit(longer, sampling, 1)
    assert_same([play.engine.poll()[ticket]], generate_plainly(play.model, play.family, [longer], sampling, [1]))
