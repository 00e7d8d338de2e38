"""Episodes from `reset` to their rewards."""

import asyncio
import gc
import pickle
import threading
import time
from dataclasses import make_dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests import tiny
from tests.tools.scripted import call, caller, episode_engine, finish, play, sampling_for, tiny_family, zoom
from tests.tools.test_dialects import PICTURES, echo, look
from vlm_grpo.engines.hf.engine import TransformersEngine
from vlm_grpo.errors import ConfigError, DataError, RewardError
from vlm_grpo.families import load_family
from vlm_grpo.records import Crop
from vlm_grpo.rewards import Scorer, zoom_reward
from vlm_grpo.tools import Toolbox
from vlm_grpo.tools.environments import ToolError
from vlm_grpo.tools.metrics import episode_counts, tool_metrics


@pytest.fixture(scope="module")
def family():
    return tiny_family("qwen3_vl", "qwen3_vl", max_prompt_length=2000)


class Counter:
    built = 0

    def __init__(self):
        Counter.built += 1
        self._thread = threading.get_ident()

    def reset(self, solution, **row):
        self.count, self.target = 0, int(solution)

    def add(self, step: int) -> int:
        """Count on.

        Args:
            step: How far.
        """
        assert threading.get_ident() == self._thread
        self.count += step
        return self.count

    async def get_reward(self):
        return float(self.count == self.target)


def score(family, group, rewards, weights=None, **flags):
    return Scorer(rewards, weights, SimpleNamespace(**flags)).score([group], family.decode([group]), None, 100)[0]


def test_failures_become_results_that_the_model_reads(family):
    def broken() -> str:
        """Fail."""
        raise SystemExit("gone")

    turns = [call("nothing"), call("echo", wrong=1), call("broken"), call("echo", text="fine"), "Done."]
    (completion,) = play(family, [turns], [echo, broken]).completions
    assert [made.failed for made in completion.calls] == [True, True, True, False]
    assert completion.messages[1] == {
        "role": "tool",
        "name": "nothing",
        "content": "{'error': 'Tool nothing not found.'}",
    }
    assert "unexpected keyword argument 'wrong'" in family.tokenizer.decode(completion.replies[1].ids)
    metrics = tool_metrics([episode_counts(completion)])
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (4, 0.75)


@pytest.mark.parametrize("error", [SystemExit(2), asyncio.CancelledError()], ids=repr)
def test_an_async_tool_cannot_end_the_loop_that_others_share(family, error):
    async def broken() -> str:
        """Fail."""
        raise error

    async def healthy() -> str:
        """Work."""
        return "fine"

    (completion,) = play(family, [[call("broken"), call("healthy"), "Done."]], [broken, healthy]).completions
    assert [made.failed for made in completion.calls] == [True, False]
    assert type(error).__name__ in completion.calls[0].result


def test_a_slow_tool_holds_up_only_its_own_episode(family):
    go_on = threading.Event()

    def wait() -> bool:
        """Wait for the other episode."""
        return go_on.wait(30)

    def release() -> None:
        """Let it go on."""
        go_on.set()

    scripts = [[call("wait"), "1"], [call("echo", text="a"), call("echo", text="b"), call("release"), "2"]]
    assert play(family, scripts, [wait, release, echo]).completions[0].calls[0].result == "True"


def test_async_calls_of_a_turn_run_together_and_keep_their_order(family):
    barrier = asyncio.Barrier(2)

    async def meet(who: str) -> str:
        """Wait for the other call.

        Args:
            who: The caller.
        """
        await barrier.wait()
        return who

    turn = call("meet", who="a") + call("echo", text="b") + call("meet", who="c")
    assert [made.result for made in play(family, [[turn, "1"]], [meet, echo]).completions[0].calls] == list("abc")


def test_a_tool_past_its_deadline_is_an_error_and_its_environment_is_not_used_again(family):
    never = threading.Event()

    class Stuck(Counter):
        def hang(self) -> None:
            """Never return."""
            never.wait(30)

        async def sleep(self) -> None:
            """Never return."""
            await asyncio.sleep(30)

    engine = episode_engine(
        family, [[call("hang") + call("sleep") + call("echo", text="on"), "1"]], [echo], Stuck, tool_timeout=0.3
    )
    job = family.encode(tiny.example()), sampling_for(family, 1), 0
    (completion,) = finish(engine, [engine.submit(*job)])[0].completions
    never.set()
    assert [made.result for made in completion.calls] == ["{'error': 'No result within 0.3 seconds.'}"] * 2 + ["on"]
    stuck = completion.environment.environment
    del completion
    gc.collect()
    assert finish(engine, [engine.submit(*job)])[0].completions[0].environment.environment is not stuck


def test_each_limit_ends_an_episode_and_no_result_is_cut(family, caplog):
    turns = [call("look", number=0), call("look", number=1), "Done."]
    (whole,) = play(family, [turns], [look]).completions
    first, second = (len(turn.ids) + len(turn.reply.ids) for turn in whole.turns[:2])
    for limits, ending, images, calls in [
        ({"max_tool_calling_iterations": 0}, "turns", 0, 0),
        ({"max_tool_calling_iterations": 1}, "turns", 1, 1),
        ({"max_tool_calling_iterations": 2, "max_tool_images": 2, "max_tokens": len(whole.ids)}, "answer", 2, 2),
        ({"max_tool_images": 1}, "images", 1, 2),
        ({"max_tokens": first + 3}, "length", 1, 1),
        ({"max_tokens": first + second}, "length", 1, 2),
        ({"max_tokens": first + second + 1}, "length", 2, 2),
    ]:
        (completion,) = play(family, [turns], [look], **limits).completions
        assert (completion.ending, len(completion.media), len(completion.calls)) == (ending, images, calls)
        assert completion.reached_limit == (ending != "answer") and completion.turns[-1].reply is None
        assert completion.ids == whole.ids[: len(completion.ids)] and len(completion.ids) <= limits.get(
            "max_tokens", 999
        )
        assert completion.messages[-1]["role"] == "assistant"
        assert tool_metrics([episode_counts(completion)])["tools/images_per_episode"] == images
    assert "max_tool_images=1" in caplog.text and "max_completion_length left" in caplog.text


@pytest.mark.parametrize(
    ("returned", "images"),
    [
        (PICTURES[0], 1),
        (("Two:", PICTURES[0].convert("P"), PICTURES[1].convert("RGBA")), 2),
        ([1, {"type": "cat"}], 0),
        (np.eye(3), 0),
        ({"picture": PICTURES[0]}, None),
        (np.zeros((40, 40, 3), "uint8"), None),
        (torch.zeros(3, 40, 40), None),
        (b"\x89PNG\r\n", None),
        (make_dataclass("Found", ["picture"])(PICTURES[0]), None),
        (iter(PICTURES), None),
        ([{"type": "image", "image": "photo.png"}], None),
        ([{"type": "image_url", "image_url": {"url": "photo.png"}}], None),
    ],
)
def test_an_image_is_shown_or_refused_and_never_dropped(family, returned, images):
    def give() -> object:
        """Give it."""
        return returned

    if images is None:
        with pytest.raises(ToolError, match="Row 0: the tool `give` returned.*Return text, a Pillow image"):
            play(family, [[call("give"), "1"]], [give])
    else:
        (completion,) = play(family, [[call("give"), "1"]], [give]).completions
        assert [media.image.mode for media in completion.media] == ["RGB"] * images
        assert images or completion.calls[0].result == str(returned)


def test_a_text_model_takes_text_tools_and_refuses_images():
    family = tiny_family("text", "qwen3")
    assert play(family, [[call("echo", text="hi"), "1"]], [echo]).completions[0].calls[0].result == "hi"
    with pytest.raises(DataError, match="text-only"):
        play(family, [[call("look", number=0), "1"]], [look])
    with pytest.raises(ConfigError, match="text-only"):
        Toolbox.of(None, "zoom").attach(family)


def test_the_control_blanks_a_crop_and_keeps_all_else(family):
    seen, blank = (
        play(family, [[zoom(0, 0, 500, 500), "1"]], "zoom", blank=b, zoom_pixels=4096) for b in (False, True)
    )
    (crop,), (blanked,) = seen.completions[0].media, blank.completions[0].media
    assert seen.completions[0].ids == blank.completions[0].ids and crop.crop == blanked.crop == Crop(0, (0, 0, 42, 28))
    assert len(blanked.image.getcolors()) == 1 and crop.image.getcolors() is None
    assert seen.prompt.images == blank.prompt.images


def test_an_environment_rewards_its_own_episode_and_is_reused_only_when_that_is_gone(family):
    engine = episode_engine(family, [[call("add", step=step), "1"] for step in (1, 2)], None, Counter)
    job = family.encode(tiny.example()), sampling_for(family, 2), 0
    (first,) = finish(engine, [engine.submit(*job)])
    finish(engine, [engine.submit(*job)])

    def counts(environments, **_):
        return [environment.count for environment in environments]

    rewards, weights = Toolbox.of(None, None, Counter).with_rewards([counts], [2.0])
    restored = replace(first, completions=pickle.loads(pickle.dumps(first.completions)))
    for group in (first, restored):
        scored = score(family, group, rewards, weights, accuracy_reward="Counter")
        assert (scored.rewards, scored.totals) == ({"counts": [1, 2], "Counter": [1, 0]}, [3, 4])
    gc.collect()
    built = Counter.built
    (third,) = finish(engine, [engine.submit(*job)])
    assert Counter.built == built
    assert not {c.environment.environment for c in first.completions} & {
        c.environment.environment for c in third.completions
    }


def test_a_row_chooses_among_several_environments(family):
    engine = episode_engine(family, [[call("add", step=1), "1"]], [echo], {"count": Counter, "see": "zoom"})
    rows = [replace(tiny.example(), columns={"solution": "1", "environment": name}) for name in ("count", "see", "?")]
    prompts = [family.encode(row) for row in rows[:2]]
    assert [['"add"' in p.text, "zoom" in p.text, "echo" in p.text] for p in prompts] == [[1, 0, 1], [0, 1, 1]]
    groups = finish(engine, [engine.submit(prompt, sampling_for(family, 1), 0) for prompt in prompts])
    assert [(c.calls[0].failed, c.environment_reward) for g in groups for c in g.completions] == [(0, 1), (1, None)]
    with pytest.raises(DataError, match="one of: count, see"):
        family.encode(rows[2])


@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm"])
@pytest.mark.parametrize("alike", [True, False])
def test_what_reset_returns_ends_the_last_message(kind, alike):
    class Opens:
        def reset(self, episode_seed):
            self.said = " Look" if alike else f" Look {episode_seed}"
            self.picture = 0 if alike else episode_seed % 2
            return [self.said, PICTURES[self.picture]]

    family = tiny_family(kind)
    group = play(family, [["1"]] * 3, None, Opens, max_tokens=2)
    for completion in group.completions:
        state, example = completion.environment_state, tiny.example(images=[tiny.noise_image(0)])
        example.prompt[0]["content"] += [{"type": "text", "text": state["said"]}, {"type": "image"}]
        example.images.append(PICTURES[state["picture"]])
        wanted, found = family.encode(example), group.prompt.continued(completion.turns[:-1])
        assert (found.ids, found.engine_ids, found.images) == (wanted.ids, wanted.engine_ids, wanted.images)
        assert torch.equal(found.positions, wanted.positions) and completion.ending == "answer"
    assert len(group.prompt.media) == 1 + alike and group.prompt.observed == alike
    assert score(family, group, [lambda completion_ids, **_: list(map(len, completion_ids))]).totals == [2] * 3


def test_an_environment_that_fails_stops_the_run_and_names_the_row(family):
    class Fails(Counter):
        def reset(self, **row):
            raise KeyError("target")

    with pytest.raises(ToolError, match=r"Row 0: `Fails.reset` raised KeyError: 'target' \(.*test_episodes.py, line"):
        play(family, [["1"]] * 2, None, Fails)


@pytest.mark.parametrize("returned", ["1", b"1", float("inf"), [1, 2]])
def test_an_environments_reward_is_checked_as_any_other(family, returned):
    class Odd(Counter):
        def get_reward(self):
            return returned

    with pytest.raises(RewardError, match="Row 0: the reward `Odd` returned .* Return None or a finite number"):
        play(family, [["1"]], None, Odd)


def test_our_rewards_read_the_last_turn_and_a_users_get_every_message(family):
    right, seen = "<think>So.</think>\n<answer>1</answer>", []
    scripts = [
        ["<answer>7</answer>" + zoom(0, 0, 500, 500), right],
        ["<answer>1</answer>" + zoom(0, 0, 600, 500), "<answer>7</answer>"],
        [zoom(9, 9, 0, 0), right],
        [right],
        [zoom(0, 0, 700, 500), zoom(1, 1, 1, 1)],
    ]
    group = play(family, scripts, "zoom", zoom_pixels=4096, max_tool_calling_iterations=1)

    def own(completions, **_):
        seen.extend(completions)
        return [float(turns[-1]["content"] == "<answer>7</answer>") for turns in completions]

    scored = score(family, group, ["zoom", "accuracy", "format", own])
    assert scored.rewards["accuracy"] == scored.rewards["format"] == [1, 0, 1, 1, 0]
    assert scored.rewards["zoom"] == zoom_reward(seen, solution=["1"] * 5) == [1, 0, 0, 0, 0]
    assert scored.texts[:2] == [right, "<answer>7</answer>"]
    assert [turn["role"] for turn in seen[0]] == ["assistant", "tool", "assistant"]
    assert seen[0][0]["tool_calls"][0]["function"]["arguments"] == {"bbox_2d": [0, 0, 500, 500]}
    assert seen[0][1]["content"][0]["image"] == group.completions[0].media[0].image
    assert score(family, group, ["zoom", own], accuracy_reward="own").rewards["zoom"] == [0, 1, 0, 0, 0]


@pytest.mark.slow
def test_the_same_seed_gives_the_same_episodes_whatever_the_tools_timing():
    model, processor, banned_ids = caller("qwen3_vl", [call("slowly", number=0), call("slowly", number=1)])
    family = load_family(model.config, processor)

    def run(delays, seed):
        def slowly(number: int) -> list:
            """Show a picture.

            Args:
                number: Which one.
            """
            time.sleep(delays[number])
            return look(number)

        toolbox = Toolbox.of(SimpleNamespace(max_tool_calling_iterations=2), [slowly])
        toolbox.attach(family)
        engine = toolbox.wrap(TransformersEngine(model, family))
        sampling = replace(sampling_for(family, 4, 400), banned_ids=tuple(banned_ids))
        prompts = [family.encode(example) for example in tiny.mixed_examples()[:2]]
        groups = finish(engine, [engine.submit(prompt, sampling, seed + at) for at, prompt in enumerate(prompts)])
        return [[turn.ids for turn in completion.turns] for group in groups for completion in group.completions]

    episodes = run((0, 0.05), 0)
    assert episodes == run((0.05, 0), 0) != run((0, 0), 5)
    assert len({str(turns[1]) for turns in episodes if len(turns) > 1}) > 2


def test_no_part_of_a_key_is_in_the_warning_about_a_tool(family, caplog, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key := "open-sesame-open-sesame")

    def log_in() -> str:
        """Logs in."""
        raise PermissionError(key * 100)

    play(family, [[call("log_in"), "Done."]], [log_in])
    assert "<REDACTED>" in caplog.text and "sesame" not in caplog.text
