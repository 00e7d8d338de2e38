"""One group's episodes, from `reset` to `get_reward`. Each is a coroutine, so it waits only for itself."""

import asyncio
import copy
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from vlm_grpo.data.images import LazyImage
from vlm_grpo.engines.base import Job
from vlm_grpo.errors import DataError, Stopped
from vlm_grpo.families import Family
from vlm_grpo.markers import THINK
from vlm_grpo.records import Completion, Ending, Example, Group, Message, Prompt, Span, ToolCall, Turn
from vlm_grpo.rewards.calling import checked_reward
from vlm_grpo.terminal import printable
from vlm_grpo.tools.dialects import Dialect
from vlm_grpo.tools.environments import Kind, Seat, Tool, ToolError, describe, must_work
from vlm_grpo.tools.flags import ToolFlags
from vlm_grpo.tools.loading import Kinds
from vlm_grpo.tools.replies import open_group, reply_span
from vlm_grpo.tools.results import TooLarge, ToolResult, plain
from vlm_grpo.tools.workers import Call, ToolTimeout
from vlm_grpo.tools.zoom import BadRequest, Zoom

Sample = Callable[[Job], Awaitable[Group]]
Item = TypeVar("Item")

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Rules:
    """What all episodes of a run have in common."""

    family: Family
    dialect: Dialect
    flags: ToolFlags
    kinds: Kinds
    context_length: int
    slots: asyncio.Semaphore
    _warned: set[str] = field(default_factory=set)

    @cached_property
    def placeholder_id(self) -> int | None:
        family = self.family
        return family.tokenizer.convert_tokens_to_ids(family.processor.image_token) if family.has_tower else None

    def kind_of(self, example: Example) -> Kind:
        name = None if None in self.kinds else example.columns.get("environment")
        if not isinstance(name, str | None) or name not in self.kinds:
            raise DataError(
                f"{example.origin}: its `environment` is {name!r:.80}. Give each row one of: "
                f"{', '.join(map(str, self.kinds))}."
            )
        return self.kinds[name]

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning(printable(f"{message} This is said once; the tools/ metrics count how often it happens."))


async def play_group(rules: Rules, job: Job, sample: Sample, together: bool) -> Group:
    """With `together`, the first turns are one request, for an engine that has no cache of prefixes to find them in."""
    episodes = [Episode(rules, job, member) for member in range(job.sampling.n)]
    observations = await _all([episode.reset() for episode in episodes])
    prompt, openings = await asyncio.to_thread(open_group, rules.family, job.prompt, observations)
    firsts: list[Group | None] = [None] * len(episodes)
    for at, episode in enumerate(episodes):
        episode.begin(prompt, openings[at] if openings else None, observations[at])
    if together and not openings:
        sampling = replace(job.sampling, max_tokens=episodes[0].room)
        group = await sample(Job(prompt.continued([]), sampling, job.seed))
        firsts = [replace(group, completions=[completion]) for completion in group.completions]
    completions = await _all([episode.play(sample, first) for episode, first in zip(episodes, firsts, strict=True)])
    return Group(prompt, completions, min(version for episode in episodes for version in episode.versions))


class Episode:
    seat: Seat
    prompt: Prompt  # the group's
    room: int  # the tokens that it may still add

    def __init__(self, rules: Rules, job: Job, member: int) -> None:
        self.rules, self.job, self.member = rules, job, member
        self.example, self.flags, self.kind = job.prompt.example, rules.flags, rules.kind_of(job.prompt.example)
        self.dialect = rules.dialect.for_prompt(self.example.prompt)
        self.turns: list[Turn] = []
        self.messages: list[Message] = []
        self.versions: list[int] = []  # of the weights, for each turn so far
        self.images = 0

    async def reset(self) -> ToolResult | None:
        async with self.rules.slots:
            self.seat = await self.kind.take(self.flags.tool_timeout)
        if self.seat.environment is None:
            return None
        if (returned := await self._must_work("reset", partial(self.seat.environment.reset, **self._row()))) is None:
            return None
        observation = await asyncio.to_thread(ToolResult.of, returned, f"{self.example.origin}: `reset`")
        self.images = len(observation.images)
        if observation.failed or self.images > self.flags.max_tool_images:
            raise ToolError(
                f"{self.example.origin}: `reset` returned an empty image, or more than max_tool_images="
                f"{self.flags.max_tool_images}. Return fewer, or raise the limit."
            )
        return observation

    def begin(self, prompt: Prompt, opening: Span | None, observation: ToolResult | None) -> None:
        """An opening is the episode's own part of the prompt, so it does not count against the completion's length."""
        self.prompt = prompt
        if opening:
            self.turns.append(Turn([], [], opening, text=observation.text if observation else ""))
        length = len(prompt.ids) + (len(opening.ids) if opening else 0)
        self.room = max(1, min(self.job.sampling.max_tokens, self.rules.context_length - length))

    async def play(self, sample: Sample, first: Group | None) -> Completion:
        ending = None
        while ending is None:
            sampling = replace(self.job.sampling, n=1, max_tokens=self.room)
            seed = self._seed(1 + len(self.versions))
            group, first = first or await sample(Job(self.prompt.continued(self.turns), sampling, seed)), None
            self.versions.append(group.version)
            ending = await self._take_turn(group.completions[0])
        completion = Completion(self.turns, group.completions[0].truncated, self.messages, ending)
        environment, reward = self.seat.environment, None
        if self.kind.has_reward:
            returned = await self._must_work("get_reward", environment.get_reward)
            reward = checked_reward(self.kind.type.__name__, returned, self.example.origin)
        if isinstance(environment, Zoom):
            environment._forget()
        lease = self.kind.lend(self.seat)
        if environment is None:
            return completion
        return replace(
            completion,
            environment=lease,
            environment_name=type(environment).__name__,
            environment_state=_state(environment),
            environment_reward=reward,
        )

    async def _take_turn(self, sampled: Completion) -> Ending | None:
        """Record a turn, and answer its calls. None if the episode goes on."""
        (turn,), rules, template = sampled.turns, self.rules, self.rules.family.template
        message = self.dialect.read(turn.ids, self.kind.schemas, is_first=not self.messages)
        if rules.placeholder_id in turn.ids:  # Gemma 3 can write one, and vLLM would put the next image there
            message = {"role": "assistant", "content": template.decode(turn.ids)}
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        # Some models write a call with tokens that `decode` leaves out.
        written = turn.ids if sampled.truncated else turn.ids[:-1]
        text = template.tokenizer.decode(written) if calls else template.decode(turn.ids)
        # Rewards take the first turn's opening for the last's, and Gemma 4 opens a thought only after a result.
        is_begun = (
            bool(self.messages) and self.dialect.begins_thinking(False) and not self.dialect.begins_thinking(True)
        )
        turn = replace(turn, text=THINK * is_begun + text)
        self.turns.append(turn)
        self.messages.append(message)
        self.room -= len(turn.ids)
        if sampled.truncated or not calls:
            return "length" if sampled.truncated else "answer"
        if self.flags.max_tool_calling_iterations == len(self.versions) - 1:
            return "turns"
        return await self._answer(turn, calls)

    async def _answer(self, turn: Turn, calls: list[dict[str, Any]]) -> Ending | None:
        rules, results = self.rules, await self._run(calls)
        made = [
            ToolCall(r.name, call["arguments"] if isinstance(call["arguments"], dict) else {}, r.failed, r.text)
            for call, r in zip(calls, results, strict=True)
        ]
        self.turns[-1] = replace(turn, calls=tuple(made))
        self.images += sum(len(result.images) for result in results)
        if self.images > self.flags.max_tool_images:
            return self._end_at("images", f"more images than max_tool_images={self.flags.max_tool_images}")
        text, stop_ids, reply = "".join(result.text for result in results), self.job.sampling.stop_ids, None
        if not await asyncio.to_thread(rules.family.template.is_far_over, text, self.room):
            reply = await asyncio.to_thread(reply_span, rules.family, self.dialect, self.example, results, stop_ids)
        if reply is None or len(reply.ids) >= self.room:
            size = f"{len(reply.ids):,} tokens" if reply else f"{len(text):,} characters"
            return self._end_at("length", f"{size}, and max_completion_length left {self.room:,} tokens")
        shown = tuple(replace(call, images=len(result.images)) for call, result in zip(made, results, strict=True))
        self.turns[-1] = replace(turn, calls=shown, reply=reply)
        self.messages += [result.message for result in results]
        self.room -= len(reply.ids)
        return None

    async def _run(self, calls: list[dict[str, Any]]) -> list[ToolResult]:
        """As in TRL, a turn's plain functions run one after the other, and its async ones together."""
        tools = {tool.__name__: tool for tool in self.kind.tools(self.seat)}
        in_order = asyncio.Lock()

        async def run(call: dict[str, Any]) -> ToolResult:
            if (tool := tools.get(call["name"])) is None:
                return ToolResult.of_error(f"Tool {call['name']} not found.")
            async with asyncio.Lock() if asyncio.iscoroutinefunction(tool) else in_order:
                return await self._call(tool, call["arguments"])

        results = await _all([run(call) for call in calls])
        return [replace(result, name=call["name"]) for call, result in zip(calls, results, strict=True)]

    async def _call(self, tool: Tool, arguments: object) -> ToolResult:
        what = f"{self.example.origin}: the tool `{tool.__name__}`"
        if not isinstance(arguments, dict):
            return ToolResult.of_error("The arguments must be an object, with a value for each name.")
        try:
            async with self.rules.slots:
                function = partial(tool, **copy.deepcopy(arguments))
                returned = await self.seat.worker.call(function, self.flags.tool_timeout)
        except Stopped:
            raise
        except Exception as error:
            if not isinstance(error, BadRequest):
                cause = "passed tool_timeout" if isinstance(error, ToolTimeout) else f"raised {describe(error):.300}"
                topic = f"{tool.__name__} {type(error).__name__}"
                self.rules.warn_once(topic, f"{what} {cause}. The model reads the error as the result.")
            return ToolResult.of_error(error)
        try:
            return await asyncio.to_thread(ToolResult.of, returned, what, self.job.sampling.blank_tool_images)
        except TooLarge as error:
            self.rules.warn_once(f"{tool.__name__} size", f"{error} The model reads an error as the result.")
            return ToolResult.of_error("The result is too large.")

    async def _must_work(self, method: str, function: Call) -> object:
        what = f"{self.example.origin}: `{self.kind.type.__name__}.{method}`"
        async with self.rules.slots:
            return await must_work(self.seat.worker, function, self.flags.tool_timeout, what)

    def _row(self) -> dict[str, Any]:
        """The keywords of `reset`. They are copies, so that what one episode draws on an image stays its own."""
        example, own = self.example, self.kind.type is not Zoom
        convention = self.rules.family.box_convention or "original"  # as rewards get it
        row = {"box_convention": convention, "group_seed": self.job.seed, "episode_seed": self._seed(0)}
        row |= copy.deepcopy(example.columns | {"prompt": example.prompt}) if own else {}
        if None not in self.rules.kinds:  # the column has chosen the environment
            row.pop("environment", None)
        images, resized = (
            [LazyImage(image.size, image.copy) if own else image for image in each]
            for each in (example.images, self.job.prompt.images)
        )
        row |= {"image": next(iter(images), None), "images": images, "resized_images": resized}
        # We pass more keywords than TRL does, so a `reset` with no **kwargs gets only those that it names.
        parameters = inspect.signature(self.seat.environment.reset).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in row.items() if takes_all or name in parameters}

    def _seed(self, use: int) -> int:
        """It depends on the episode alone, and not on the order in which turns reach the engine."""
        return int(np.random.SeedSequence([self.job.seed, self.member, use]).generate_state(1)[0] >> 1)

    def _end_at(self, limit: Ending, cause: str) -> Ending:
        message = f"{self.example.origin}: the tools returned {cause}. A result is never cut, so the episode ends here."
        self.rules.warn_once(limit, message)
        return limit


def _state(environment: object) -> dict[str, object]:
    """Its public attributes that a checkpoint can hold."""
    state: dict[str, object] = {}
    for name, value in list(getattr(environment, "__dict__", {}).items()):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            state |= {} if name.startswith("_") else {name: plain(value)}
    return state


async def _all(steps: list[Awaitable[Item]]) -> list[Item]:
    """Side by side. The first error cancels the rest."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
