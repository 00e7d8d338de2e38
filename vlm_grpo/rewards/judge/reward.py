"""From TRL's keywords to the judge's requests, and from its verdicts to rewards."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vlm_grpo.data.layouts.answers import accepted_answers
from vlm_grpo.errors import ConfigError, RewardError
from vlm_grpo.flags import flags_of
from vlm_grpo.rewards.attempts import Attempt, question_text, read_choices, split_attempts
from vlm_grpo.rewards.flags import RewardFlags
from vlm_grpo.rewards.graders.answer import verbatim_answer, verbatim_gold
from vlm_grpo.rewards.graders.table import GRADERS
from vlm_grpo.rewards.judge.messages import DEFAULT_RUBRIC, image_url, request_messages
from vlm_grpo.rewards.judge.server import JudgeServer, Verdicts, shared_server
from vlm_grpo.rewards.workers.grading import grade, right_threshold
from vlm_grpo.terminal import printable

logger = logging.getLogger(__name__)


class JudgeReward:
    """Its settings are keywords, with the names of the `judge_` flags."""

    __name__ = "judge"

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def __call__(self, completions: list[Any], **kwargs: Any) -> list[float | None]:
        flags = judge_flags(kwargs)
        attempts = split_attempts(completions, kwargs)
        rewards: list[float | None] = [0.0] * len(attempts)
        if grader := flags.judge_after:
            for at, value in enumerate(grade(grader, attempts).rewards):
                rewards[at] = float(value is not None and value >= right_threshold(grader, attempts[at].columns))
        rubric, urls = _rubric(flags), dict[int, str]()
        requests = {
            at: request_messages(
                "\n\n".join(filter(None, [rubric or DEFAULT_RUBRIC, _own_rubric(attempt)])),
                flags.judge_max_score,
                _facts(attempt, answer.texts[0], with_reasoning=bool(rubric or _own_rubric(attempt))),
                _image_urls(attempt, urls) if flags.judge_images else [],
            )
            for at, attempt in enumerate(attempts)
            if not rewards[at] and (answer := verbatim_answer(attempt.text, attempt.in_think))
        }
        verdicts = judge_server(flags).ask(list(requests.values()), flags.judge_max_score)
        for at, score in zip(requests, verdicts.scores, strict=True):
            rewards[at] = None if score is None else score / flags.judge_max_score
        self._report(verdicts, kwargs.get("log_metric") or (lambda name, value: None))
        return rewards

    def _report(self, verdicts: Verdicts, log_metric: Callable[[str, float], None]) -> None:
        failures, judged = verdicts.scores.count(None), len(verdicts.scores)
        counts = {"failures": failures, "requests": verdicts.requests, "cache_hits": judged - verdicts.requests}
        for name, count in counts.items():
            log_metric(f"grading/judge/{name}", float(count))
        for fault, _ in verdicts.faults.most_common(1):
            kind = fault.partition(" (")[0].partition(":")[0]
            if kind not in self._warned or failures > judged / 2:
                self._warned.add(kind)
                message = f"The judge failed on {failures} of {judged} completions, which are left out: {fault}"
                logger.warning(printable(f"{message}. See grading/judge/failures."))


def judge_flags(keywords: dict[str, Any]) -> RewardFlags:
    """Raises if the settings cannot work. No request is made."""
    given = {name: value for name, value in keywords.items() if name.startswith("judge_")}
    if columns := [name for name, value in given.items() if isinstance(value, list) and hasattr(RewardFlags, name)]:
        raise ConfigError(f"{columns[0]} is a setting of the judge, and cannot come from the data. Rename that column.")
    flags = flags_of(RewardFlags, given)
    if not flags.judge_url:
        raise ConfigError("The `judge` reward has no default server. Pass --judge_url, as in http://HOST:PORT/v1.")
    try:
        url = urlsplit(flags.judge_url)
        is_plain = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or url.query or "@" in url.netloc:
        raise ConfigError(
            "judge_url must look like http://HOST:PORT/v1, with no password or query, since flags are logged. "
            "Put a key in an environment variable, and name that with --judge_api_key_env."
        )
    if flags.judge_api_key_env and not os.environ.get(flags.judge_api_key_env, "").strip():
        raise ConfigError(
            "The variable that judge_api_key_env names is not set. Give the variable's name, not the key."
        )
    if flags.judge_after and flags.judge_after not in ("accuracy", *GRADERS):
        raise ConfigError(f"judge_after is {flags.judge_after!r}. Use one of: accuracy, {', '.join(GRADERS)}.")
    _rubric(flags)
    return flags


def judge_server(flags: RewardFlags) -> JudgeServer:
    key = os.environ[flags.judge_api_key_env].strip() if flags.judge_api_key_env else None
    limits = flags.judge_concurrency, flags.judge_timeout, flags.judge_retries
    return shared_server(flags.judge_url, flags.judge_model, key, *limits)


def _rubric(flags: RewardFlags) -> str:
    text = (flags.judge_rubric or "").strip()
    if not (re.fullmatch(r"[!-~]+|.*\.(?:txt|md)", text) or os.path.isfile(text)):  # one word is a mistyped path
        return text
    try:
        rubric = Path(text).expanduser().read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"judge_rubric names a file that cannot be read ({error}). Give a UTF-8 file, or text."
        ) from error
    if not rubric:
        raise ConfigError(f"judge_rubric names {text}, which is empty. Write the rubric there, or drop the flag.")
    return rubric


def _own_rubric(attempt: Attempt) -> str:
    rubric = attempt.columns.get("rubric") or ""
    return "\n".join(map(str, rubric)) if isinstance(rubric, list) else str(rubric)


def _facts(attempt: Attempt, answer: str, with_reasoning: bool) -> dict[str, Any]:
    """By default the judge sees no reasoning, so the policy cannot learn to argue with it there."""
    columns = attempt.columns
    golds = [verbatim_gold(columns.get("solution")), *accepted_answers(columns.get("answers"))]
    return {
        "question": question_text(columns),
        "options": {chr(ord("A") + at): text for at, text in enumerate(read_choices(columns))},
        "reference_answers": list(dict.fromkeys(filter(None, golds))),
        "whole_response": attempt.text if with_reasoning else None,
        "answer": answer,
    }


def _image_urls(attempt: Attempt, known: dict[int, str]) -> list[str]:
    """The images as the policy saw them, each encoded once per batch."""
    columns = attempt.columns
    images = columns.get("resized_images") or columns.get("images") or columns.get("image") or []
    images = images if isinstance(images, list) else [images]
    for image in images:
        if not hasattr(image, "convert"):
            raise RewardError(f"judge_images needs decoded images, and this row has {image!r:.80}. Drop judge_images.")
        if id(image) not in known:
            known[id(image)] = image_url(image)
    return [known[id(image)] for image in images]
