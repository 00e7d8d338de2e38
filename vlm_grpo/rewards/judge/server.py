"""Requests to the judge's server: a bounded number at a time, retried, and cached."""

import asyncio
import hashlib
import json
import os
import re
from collections import Counter, OrderedDict
from collections.abc import Awaitable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from vlm_grpo.errors import ConfigError
from vlm_grpo.rewards.event_loop import submit
from vlm_grpo.rewards.judge.messages import DEFAULT_RUBRIC, read_verdict, request_messages, verdict_format

CACHED = 100_000  # verdicts
GIVE_UP_AFTER = 16  # requests in a row that reach no server, after which the rest of a batch is not tried
LONGEST_BACKOFF = 60.0  # seconds that a retry may wait, which is the client's limit for Retry-After

Messages = list[dict[str, Any]]


@dataclass
class Verdicts:
    scores: list[int | None] = field(default_factory=list)
    requests: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    unreachable: int = 0  # requests in a row


class JudgeServer:
    def __init__(
        self, url: str, model: str | None, key: str | None, concurrency: int, timeout: float, retries: int
    ) -> None:
        import openai

        # Given no key, the client would send OPENAI_API_KEY to whichever server this is.
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", timeout=timeout, max_retries=retries)
        self._url, self._model, self._key = url, model, key
        self._slots = asyncio.Semaphore(concurrency)
        self._patience = timeout * (retries + 1) + LONGEST_BACKOFF * retries  # a reply may trickle in for ever
        self._cache: OrderedDict[bytes, int] = OrderedDict()
        self._plain = False  # the server has refused a JSON schema or a temperature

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
            question = request_messages(DEFAULT_RUBRIC, 1, {"question": "1 + 1?", "answer": "2"}, [])
            for fault in self.ask([question], 1).faults:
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

    async def _ask_all(self, requests: list[Messages], top: int) -> Verdicts:
        keys = [hashlib.sha256(json.dumps(request).encode()).digest() for request in requests]
        scores: dict[bytes, int | None] = {key: self._cache[key] for key in keys if key in self._cache}
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in scores}
        verdicts = Verdicts(requests=len(new))
        scores |= zip(
            new, await asyncio.gather(*(self._ask(each, top, verdicts) for each in new.values())), strict=True
        )
        for key, score in scores.items():
            if score is not None:
                self._cache[key] = score
                self._cache.move_to_end(key)
        while len(self._cache) > CACHED:
            self._cache.popitem(last=False)
        verdicts.scores = [scores[key] for key in keys]
        return verdicts

    async def _ask(self, messages: Messages, top: int, verdicts: Verdicts) -> int | None:
        import openai

        async with self._slots:
            if verdicts.unreachable >= GIVE_UP_AFTER:
                return None
            try:
                choice = (await asyncio.wait_for(self._complete(messages, top), self._patience)).choices[0]
                reply = choice.message.content or ""
                score = None if choice.finish_reason == "length" else read_verdict(reply, top)
            except Exception as error:  # the client passes on whatever shape of reply a server sends
                verdicts.faults[self._describe(error)] += 1
                unreachable = isinstance(error, openai.APIConnectionError | TimeoutError)
                verdicts.unreachable = verdicts.unreachable + 1 if unreachable else 0
                return None
        verdicts.unreachable = 0
        if score is None:
            verdicts.faults[f"the reply is not a verdict: {self._without_key(reply)[:80]!r}"] += 1
        return score

    async def _complete(self, messages: Messages, top: int) -> Any:
        import openai

        request: dict[str, Any] = {"model": self._model, "messages": messages}
        create = self._client.chat.completions.create
        if not self._plain:
            strict: dict[str, Any] = {"temperature": 0, "response_format": verdict_format(top)}
            try:
                return await create(**request, **strict)
            except (openai.BadRequestError, openai.UnprocessableEntityError):
                pass
        reply = await create(**request)
        self._plain = True  # only now, since the first refusal may have been about the messages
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
