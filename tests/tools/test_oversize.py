"""What is too large is refused before it is tokenised or written out whole."""

import io
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.tools.scripted import call, play, tiny_family
from vlm_grpo.checkpoints.progress import dump_completion
from vlm_grpo.errors import DataError
from vlm_grpo.families.template import PIECE, Template
from vlm_grpo.tools.environments import ToolError
from vlm_grpo.training.sft.batches import Collator

LONG = "word " * 300_000


@pytest.fixture
def family(monkeypatch):
    """It fails the test if much is tokenised."""
    tokenize, lengths = Template.tokenize, []

    def counted(self, text, **options):
        lengths.append(len(text))
        assert sum(lengths) < 4 * PIECE
        return tokenize(self, text, **options)

    monkeypatch.setattr(Template, "tokenize", counted)
    return tiny_family("qwen3_vl", "qwen3_vl", max_prompt_length=2000)


def nested(depth, wrap):
    return reduce(lambda inner, _: wrap(inner), range(depth), "x")


def episode(family, returned):
    def give() -> object:
        """Give it."""
        return returned

    return play(family, [[call("give"), "1"]], [give]).completions[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: LONG * 2,
        lambda: [{"type": "text", "text": LONG}] * 1000,
        lambda: nested(5000, lambda inner: [inner]),
        lambda: nested(5000, lambda inner: {"in": inner}),
        lambda: nested(5000, lambda inner: SimpleNamespace(inner=inner)),
        lambda: nested(30, lambda inner: ["word " * 100, inner, inner]),
        lambda: [tiny.noise_image(0, (1000, 1000))] * 1000,
        lambda: 10**5000,
    ],
    ids=["text", "blocks", "lists", "dicts", "objects", "doubling", "images", "number"],
)
def test_the_model_reads_that_a_result_is_too_large(family, make, caplog):
    completion = episode(family, make())
    assert [(made.failed, made.result) for made in completion.calls] == [
        (True, "{'error': 'The result is too large.'}")
    ]
    assert completion.ending == "answer" and "Row 0: the tool `give` returned a result that" in caplog.text


def test_a_result_that_is_far_too_long_for_the_episode_ends_it(family, caplog):
    completion = episode(family, LONG)
    assert (completion.ending, completion.replies) == ("length", [])
    assert "1,500,000 characters, and max_completion_length left" in caplog.text


def test_an_image_is_found_at_any_depth(family):
    with pytest.raises(ToolError, match="where it would be lost"):
        episode(family, reduce(lambda inner, _: {"in": inner}, range(20), tiny.noise_image(0)))


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (LONG, "far over max_prompt_length=2000"),
        (LONG * 2, "over 2,000,000 characters"),
        (nested(99, lambda inner: [inner]), "nested over 32"),
    ],
    ids=["long", "huge", "deep"],
)
def test_what_reset_returns_is_refused(family, returned, message):
    class Talks:
        def reset(self):
            return returned

    with pytest.raises((DataError, ToolError), match=f"Row 0.*`reset` returned.*{message}"):
        play(family, [["1"]] * 2, None, Talks)


@pytest.mark.parametrize("videos", [[], [tiny.noise_video(0)]], ids=["text", "video"])
def test_a_prompt_is_refused(family, videos):
    with pytest.raises(DataError, match="Row 0: the prompt has 1,500,... characters, far over max_prompt_length=2000"):
        family.encode(tiny.example(LONG, videos=videos))


@pytest.mark.parametrize("place", ["answer", "arguments", "result"])
def test_a_recorded_target_is_refused(family, place):
    text = dict.fromkeys(["arguments", "result"], "x") | {place: LONG}
    function = {"name": "f", "arguments": {"text": text["arguments"]}}
    turns = [{"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}]
    turns += [{"role": "tool", "content": text["result"]}, {"role": "assistant", "content": "1"}]
    example = replace(
        tiny.example(), **{"columns": {"worked_answer": LONG}} if "answer" in text else {"episode": turns}
    )
    with pytest.raises(DataError, match="Row 0: the answer has .* far over the model's 8,192 tokens"):
        Collator(family).encode(example)


def test_a_checkpoint_can_hold_any_environments_attributes(family):
    class Hoards:
        def reset(self):
            self.count, self.deep, self.long = 1, nested(600, lambda inner: [inner]), 10**700

    torch.save(dump_completion(play(family, [["1"]], None, Hoards).completions[0]), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)["environment_state"] == {"count": 1}
