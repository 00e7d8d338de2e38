"""The one place where completions get their rewards, for `train`, `eval`, `check` and `score`."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from vlm_grpo.data.rows import refuse_faults
from vlm_grpo.errors import ConfigError, DataError, RewardError
from vlm_grpo.flags import flags_of
from vlm_grpo.records import Group, ScoredGroup
from vlm_grpo.rewards.calling import RewardCall, call_rewards, unlogged
from vlm_grpo.rewards.episodes import IS_RIGHT, ZoomReward, episode_columns, last_text
from vlm_grpo.rewards.flags import RewardFlags
from vlm_grpo.rewards.golds import GoldReaders, gold_columns
from vlm_grpo.rewards.judge.reward import JudgeReward, judge_flags, judge_server
from vlm_grpo.rewards.registry import (
    Reward,
    RewardFunction,
    accuracy_index,
    bound_keywords,
    built_in,
    named_functions,
    resolve_rewards,
)
from vlm_grpo.terminal import printable

PATIENCE_AT_START, PATIENCE = 16, 256  # groups in a row with no reward at all, after which a run stops

logger = logging.getLogger(__name__)


class Scorer:
    """Rewards by name or as functions, with their weights. `flags` is any object that has some `RewardFlags`."""

    def __init__(
        self,
        rewards: Sequence[Reward] | Mapping[str, RewardFunction],
        weights: Sequence[float] | None = None,
        flags: Any = None,
    ) -> None:
        funcs = resolve_rewards(list(rewards.values() if isinstance(rewards, Mapping) else rewards), weights)
        self.funcs = dict(rewards) if isinstance(rewards, Mapping) else named_functions(funcs)
        self.weights = [1.0] * len(funcs) if weights is None else [float(weight) for weight in weights]
        self.flags = flags_of(RewardFlags, flags)
        self.accuracy_name = self._choose_accuracy()
        self._grader_flags = {name: value for name, value in asdict(self.flags).items() if name != "box_convention"}
        self.golds = GoldReaders(self.funcs, self._grader_flags)
        judges = [func for func in self.funcs.values() if isinstance(built_in(func), JudgeReward)]
        self._judges = [judge_flags(self._grader_flags | bound_keywords(func)) for func in judges]
        self._unrewarded: Counter[str | None] = Counter()  # groups in a row, for each reward; under None, for all
        self._patience = PATIENCE_AT_START
        self._warned: set[str] = set()

    def accuracy_only(self) -> "Scorer":
        func = self.funcs[self.accuracy_name]
        url = self.flags.judge_url if isinstance(built_in(func), JudgeReward) else None
        return Scorer({self.accuracy_name: func}, flags=replace(self.flags, accuracy_reward=None, judge_url=url))

    def score(
        self,
        groups: Sequence[Group],
        texts: Sequence[list[str]],
        box_convention: str | None,
        max_completion_length: int | None,
        **hooks: Any,
    ) -> list[ScoredGroup]:
        """`texts` are the decoded completions. A `box_convention` of None is not known.

        `hooks` are the trainer's state and its two logging functions.
        """
        pairs = [(group, _final_texts(group, own)) for group, own in zip(groups, texts, strict=True)]
        rows = [row for group, own in pairs for row in _rows(group, own)]
        origins = [group.example.origin for group, own in pairs for _ in own]
        if not rows:
            return []
        thresholds = [threshold for group, own in pairs for threshold in [self._threshold(group)] * len(own)]
        rewards = self.score_rows(rows, origins, box_convention, max_completion_length, thresholds, **hooks)
        scored, start = [], 0
        for group, own_texts in pairs:
            own = {name: values[start : start + len(own_texts)] for name, values in rewards.items()}
            totals = [_total(values, self.weights) for values in zip(*own.values(), strict=True)]
            scores: dict[str, Any] = {"rewards": own, "totals": totals, "accuracy": own[self.accuracy_name]}
            threshold = thresholds[start] if own_texts else self._threshold(group)
            scored.append(ScoredGroup(**vars(group), texts=list(own_texts), right_threshold=threshold, **scores))
            start += len(own_texts)
        return scored

    def score_rows(
        self,
        rows: Sequence[dict[str, Any]],
        origins: list[str],
        box_convention: str | None = None,
        max_completion_length: int | None = None,
        thresholds: Sequence[float] | None = None,
        **hooks: Any,
    ) -> dict[str, list[float | None]]:
        """Call each function once. A row holds one completion's keywords, under TRL's names.

        `thresholds` are the accuracies from which each row's answer is right.
        """
        hooks = {"trainer_state": None, "log_metric": unlogged, "log_extra": unlogged} | hooks
        names = dict.fromkeys(name for row in rows for name in row if name not in hooks)
        columns = {name: [row.get(name) for row in rows] for name in names}
        convention = self.flags.box_convention or box_convention or "original"
        settings = {"box_convention": convention, "max_completion_length": max_completion_length}
        batch = RewardCall(columns, origins, settings, self._grader_flags, hooks)
        bonuses = {name: func for name, func in self.funcs.items() if isinstance(built_in(func), ZoomReward)}
        bonuses.pop(self.accuracy_name, None)
        others = {name: func for name, func in self.funcs.items() if name not in bonuses}
        rewards = call_rewards(others, batch, self.flags.reward_deadline)
        if bonuses:  # they need to know which answers are right
            least = thresholds or [1.0 if self.flags.right_threshold is None else self.flags.right_threshold] * len(
                rows
            )
            pairs = zip(rewards[self.accuracy_name], least, strict=True)
            columns[IS_RIGHT] = [None if accuracy is None else accuracy >= bar for accuracy, bar in pairs]
            rewards |= call_rewards(bonuses, batch, self.flags.reward_deadline)
        return {name: rewards[name] for name in self.funcs}

    def check_golds(self, examples: Any) -> None:
        """Before a run, refuse `Example`s with a gold that will not grade as meant, and a judge that is not there."""
        if not any(self.weights):
            self._warn_once("Every reward weight is 0, so the rewards teach the model nothing. Check reward_weights.")
        self.connect_judges()
        review = self.golds.review(examples)
        if doubts := review.doubt_messages():
            raise DataError("\n".join(doubts))
        refuse_faults(review.bad, len(examples))

    def connect_judges(self) -> None:
        for flags in self._judges:
            judge_server(flags).connect()

    def check_rewarded(self, groups: Sequence[ScoredGroup]) -> None:
        """On each training batch: warn of a reward that gives only None, and stop if all of them keep doing so."""
        for group in groups:
            for name, values in [*group.rewards.items(), (None, group.totals)]:
                self._unrewarded[name] = self._unrewarded[name] + 1 if set(values) == {None} else 0
            self._patience = self._patience if self._unrewarded[None] else PATIENCE
        in_a_row = self._unrewarded[None]
        if in_a_row >= self._patience and in_a_row > len(groups):
            raise RewardError(
                f"Every reward ({', '.join(self.funcs)}) was None for the last {in_a_row} prompts, up to "
                f"{groups[-1].example.origin}, so the model is learning nothing. Check the golds with `vlm-grpo "
                "check`, and what your rewards return with `vlm-grpo score`."
            )
        for name in self.funcs:
            if self._unrewarded[name] >= PATIENCE_AT_START or in_a_row >= len(groups) > 0:
                self._warn_once(
                    f"The reward `{name}` is returning None for whole batches, which teaches the model nothing. Check "
                    "the golds with `vlm-grpo check`, and the reward with `vlm-grpo score`."
                )

    def _threshold(self, group: Group) -> float:
        given = self.flags.right_threshold
        return self.golds.right_threshold(self.accuracy_name, group.example) if given is None else given

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(printable(message))

    def _choose_accuracy(self) -> str:
        if (chosen := self.flags.accuracy_reward) is None:
            name = list(self.funcs)[accuracy_index(self.funcs)]
            if not built_in(self.funcs[name]) and sum(not built_in(func) for func in self.funcs.values()) > 1:
                logger.warning(f"`{name}` is taken as the accuracy reward. Choose it yourself with --accuracy_reward.")
            return name
        if (name := chosen.rpartition(":")[2]) not in self.funcs:
            raise ConfigError(
                f"accuracy_reward is {chosen!r}, which is not one of the rewards: {', '.join(self.funcs)}."
            )
        return name


def check_reward_flags(rewards: Sequence[Any], flags: Any) -> None:
    """Refuse what a `Scorer` would, before any weights are loaded. A reward model's name is not known until then."""
    flags, funcs = (
        flags_of(RewardFlags, flags),
        named_functions(reward for reward in rewards if not isinstance(reward, str)),
    )
    if funcs:
        is_known = flags.accuracy_reward is not None and len(funcs) == len(rewards)
        scorer = Scorer(funcs, flags=flags if is_known else replace(flags, accuracy_reward=next(iter(funcs))))
        scorer.connect_judges()


def _final_texts(group: Group, texts: list[str]) -> list[str]:
    """An episode's answer is in its last turn."""
    completions = group.completions
    return [last_text(completions[at]) if completions[at].messages else text for at, text in enumerate(texts)]


def _rows(group: Group, texts: list[str]) -> list[dict[str, Any]]:
    """The keywords of each completion. An original image is decoded only if a reward looks at its pixels."""
    prompt, example = group.prompt, group.example
    shared: dict[str, Any] = {"rendered_prompt": prompt.text}
    if images := list(example.images):
        shared |= {"image": images[0], "images": images, "original_size": images[0].size}
        shared |= {"resized_images": prompt.images or images, "resized_size": (prompt.images or images)[0].size}
    shared |= gold_columns(example)
    return [
        shared
        | {name: values[at] for name, values in group.columns.items()}
        | {
            "prompts": example.prompt,
            "completions": text if isinstance(example.prompt, str) else [{"role": "assistant", "content": text}],
            "completion_ids": group.completions[at].ids,
        }
        | (episode_columns(group.completions[at]) if group.completions[at].messages else {})
        for at, text in enumerate(texts)
    ]


def _total(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    terms = [value * weight for value, weight in zip(values, weights, strict=True) if value is not None]
    return sum(terms) if terms else None
