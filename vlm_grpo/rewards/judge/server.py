"""Requests to the judge's server: a bounded number at a time, retried, and cached."""

import asyncio
import hashlib
import json
import logging
import os
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from vlm_grpo.errors import ConfigError, RewardError
from vlm_grpo.rewards.event_loop import submit
from vlm_grpo.rewards.judge.messages import PROBE, Messages, read_verdict, verdict_choices, verdict_schema
from vlm_grpo.terminal import printable

CACHED = 100_000  # verdicts
GIVE_UP_AFTER = 16  # requests in a row that the server fails, after which the rest of a batch is not tried
TELL_EVERY = 15.0  # seconds with no reply
VERDICT_TOKENS, REASONING_TOKENS = 64, 8192

logger = logging.getLogger(__name__)

Scores = list[int | None]  # None where the judge gave no verdict


@dataclass
class Verdicts:
    scores: Scores = field(default_factory=list)
    requests: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    unanswered: int = 0  # requests in a row
    heard: float = field(default_factory=time.monotonic)  # when the last reply came


class JudgeServer:
    def __init__(
        self, url: str, model: str | None, key: str | None, concurrency: int, timeout: float, retries: int
    ) -> None:
        import openai

        # Given no key, the client would send OPENAI_API_KEY to whichever server this is.
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", timeout=timeout, max_retries=retries)
        self._url, self._model, self._key = url, model, key
        self._slots = asyncio.Semaphore(concurrency)
        self._timeout = timeout
        self._patience = timeout * (retries + 1)  # with no reply. The client obeys a Retry-After of two minutes
        self._cache: OrderedDict[bytes, int] = OrderedDict()
        self._form: Callable[[int], dict[str, Any]] | None = verdict_schema  # None once the server has refused it
        self._tokens = VERDICT_TOKENS
        self._is_failing = False  # the last request that ended got no reply

    def connect(self) -> None:
        """Refuse a server that is not there or refuses the key, and learn the name of its only model."""
        import openai

        try:
            names = [model.id for model in _wait(asyncio.wait_for(self._client.models.list(), self._patience)).data]
        except (openai.APIConnectionError, openai.AuthenticationError, TimeoutError) as error:
            raise ConfigError(
                f"The judge at {self._url} cannot be used: {self._describe(error)}. Start its server, or correct "
                "--judge_url or --judge_api_key_env."
            ) from None
        except Exception:  # not every server lists its models
            names = []
        if self._model is None and len(names) == 1:
            self._model = names[0]
        if self._model is None:
            raise ConfigError(
                f"Name the judge's model with --judge_model. {self._url} lists: {', '.join(names[:20]) or 'none'}. "
                "The URL usually ends in /v1."
            )
        if self._model not in names:  # an alias may work all the same
            for fault in self.ask([PROBE], 1).faults:
                if re.match(r"\w+ with status 40[0-5]", fault):
                    raise ConfigError(
                        f"The judge at {self._url} refuses the model {self._model!r}: {fault}. It lists: "
                        f"{', '.join(names[:20]) or 'none'}. Check --judge_model, and that the URL ends in /v1."
                    )

    def ask(self, requests: list[Messages], top: int) -> Verdicts:
        """Equal requests are sent once. A failure gives None, and is not cached."""
        if self._model is None:
            self.connect()
        return _wait(self._ask_all(requests, top))

    def require_working(self) -> None:
        """After a failure, tell a request that the server cannot take from a server that takes none."""
        end = time.monotonic() + self._timeout
        while self._is_failing:
            verdicts = Verdicts()
            _wait(self._ask_each([PROBE], 1, verdicts, end - time.monotonic()))
            if not self._is_failing:
                return
            fault = next(iter(verdicts.faults), "")
            if re.search("status 40[13]", fault) or end - time.monotonic() < self._timeout / 4:
                raise RewardError(
                    f"The judge at {self._url} fails every request: {fault}. Check its server, its key "
                    "(--judge_api_key_env) and its rate limit (--judge_concurrency)."
                )
            logger.warning(printable(f"The judge fails every request: {fault}. Trying again."))
            time.sleep(self._timeout / 6)

    async def _ask_all(self, requests: list[Messages], top: int) -> Verdicts:
        keys = [hashlib.sha256(json.dumps(request).encode()).digest() for request in requests]
        scores: dict[bytes, int | None] = {key: self._cache[key] for key in keys if key in self._cache}
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in scores}
        verdicts = Verdicts(requests=len(new))
        scores |= zip(new, await self._ask_each(list(new.values()), top, verdicts, self._patience), strict=True)
        for key, score in scores.items():
            if score is not None:
                self._cache[key] = score
                self._cache.move_to_end(key)
        while len(self._cache) > CACHED:
            self._cache.popitem(last=False)
        verdicts.scores = [scores[key] for key in keys]
        return verdicts

    async def _ask_each(self, requests: list[Messages], top: int, verdicts: Verdicts, patience: float) -> Scores:
        """The requests that are still open fail once no reply has come for `patience` seconds."""
        tasks = [asyncio.create_task(self._ask(each, top, verdicts)) for each in requests]
        try:
            while waiting := [task for task in tasks if not task.done()]:
                if (silent := time.monotonic() - verdicts.heard) >= patience:
                    verdicts.faults[f"no reply in {silent:.0f} s, as under a rate limit (status 429)"] += len(waiting)
                    self._is_failing = True
                    break
                if silent >= TELL_EVERY:
                    logger.warning(f"No reply from the judge for {silent:.0f} of at most {patience:.0f} seconds.")
                await asyncio.wait(waiting, timeout=min(TELL_EVERY, patience - silent))
            return [task.result() if task.done() else None for task in tasks]
        finally:
            for task in tasks:
                task.cancel()

    async def _ask(self, messages: Messages, top: int, verdicts: Verdicts) -> int | None:
        async with self._slots:
            if verdicts.unanswered >= GIVE_UP_AFTER:
                return None
            try:
                reply = await self._reply(messages, top)
            except Exception as error:  # the client passes on whatever shape of reply a server sends
                verdicts.faults[self._describe(error)] += 1
                is_its_own_fault = getattr(error, "status_code", 0) in (400, 413, 422)  # too long, for example
                verdicts.unanswered, self._is_failing = 0 if is_its_own_fault else verdicts.unanswered + 1, True
                return None
        verdicts.unanswered, verdicts.heard, self._is_failing = 0, time.monotonic(), False
        if (score := read_verdict(reply, top)) is None:
            verdicts.faults[f"the reply is not a verdict: {self._without_key(reply)[:80]!r}"] += 1
        return score

    async def _reply(self, messages: Messages, top: int) -> str:
        """One that is cut off shows a judge that reasons, or a JSON grammar that lets it write white space for ever."""
        tokens, form = self._tokens, self._form
        choice = (await self._complete(messages, top, {"max_completion_tokens": tokens})).choices[0]
        reply = choice.message.content or ""
        if choice.finish_reason != "length":
            return reply
        if form is verdict_schema and reply.lstrip().startswith("{"):
            self._form = verdict_choices
        elif tokens < REASONING_TOKENS:
            self._tokens = REASONING_TOKENS
        else:
            return f"(cut off) {reply.replace('</think>', '')}"
        return await self._reply(messages, top)

    async def _complete(self, messages: Messages, top: int, limit: dict[str, Any]) -> Any:
        import openai

        strict: dict[str, Any] = {"temperature": 0, **self._form(top)} if self._form else {}
        create: Any = partial(self._client.chat.completions.create, model=self._model, messages=messages, **limit)
        try:
            return await create(**strict)
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if limit and "token" in str(error):  # the server knows no such limit, or its context has no room for it
                return await self._complete(messages, top, {})
            if not strict:
                raise
        reply = await create()
        self._form = None  # only now, since the first refusal may have been about the messages
        return reply

    def _describe(self, error: Exception) -> str:
        status = f" with status {error.status_code}" if hasattr(error, "status_code") else ""
        # A server that refuses a key often quotes a part of it.
        said = "" if getattr(error, "status_code", 0) in (401, 403) else self._without_key(str(error))[:200]
        return f"{type(error).__name__}{status}" + (f" ({said})" if said else "")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _wait(awaitable: Awaitable[Any]) -> Any:
    future = submit(awaitable, "judge")
    try:
        return future.result()
    finally:
        future.cancel()  # if the wait was interrupted


shared_server = cache(JudgeServer)  # one client and one cache of verdicts for each set of arguments
os.register_at_fork(after_in_child=shared_server.cache_clear)
