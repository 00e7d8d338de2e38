"""The one place where completions get their rewards, for `train`, `eval`, `check` and `score`."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from vlm_grpo.data.rows import refuse_faults
from vlm_grpo.errors import ConfigError, DataError, RewardError
from vlm_grpo.flags import flags_of
from vlm_grpo.records import Group, ScoredGroup
from vlm_grpo.rewards.calling import RewardCall, call_rewards, limited, unlogged
from vlm_grpo.rewards.episodes import episode_columns, last_text, zoom_bonuses
from vlm_grpo.rewards.flags import RewardFlags
from vlm_grpo.rewards.functions import FormReward, ZoomReward
from vlm_grpo.rewards.golds import GoldReaders, Review, gold_columns
from vlm_grpo.rewards.judge.reward import JudgeReward, judge_flags, judge_server
from vlm_grpo.rewards.registry import Reward, RewardFunction, bound_keywords, built_in, named_functions, resolve_rewards
from vlm_grpo.terminal import printable

PATIENCE_AT_START, PATIENCE = 16, 256  # groups in a row with no reward at all, after which a run stops

logger = logging.getLogger(__name__)


class Scorer:
    """Rewards by name or as functions, with their weights. `flags` is any object that has some `RewardFlags`."""

    def __init__(
        self,
        rewards: Sequence[Reward] | Mapping[str, RewardFunction],
        weights: Sequence[float] | None = None,
        flags: object = None,
    ) -> None:
        given = list(rewards.values() if isinstance(rewards, Mapping) else rewards)
        funcs = resolve_rewards(given, weights) if given or weights else []
        self.funcs = dict(rewards) if isinstance(rewards, Mapping) else named_functions(funcs)
        self.weights = [1.0] * len(funcs) if weights is None else [float(weight) for weight in weights]
        self.flags = flags_of(RewardFlags, flags)
        self.accuracy_name = self._choose_accuracy()
        self._grader_flags = asdict(self.flags)
        self.golds = GoldReaders(self.funcs, self._grader_flags)
        self._judges = {
            name: judge_flags(self._grader_flags | bound_keywords(func))
            for name, func in self.funcs.items()
            if isinstance(built_in(func), JudgeReward)
        }
        if self.flags.judge_url and not self._judges:
            raise ConfigError("judge_url is set, but `judge` is not one of the rewards. Add it, or drop --judge_url.")
        zooms = [name for name, func in self.funcs.items() if isinstance(built_in(func), ZoomReward)]
        if zooms and not all(map(built_in, self.funcs.values())):
            self.require_accuracy("The `zoom` reward")
        self._bonuses = zooms if self.accuracy_name and self.accuracy_name not in zooms else []
        self._unrewarded: Counter[str | None] = Counter()  # groups in a row, for each reward; under None, for all
        self._patience = PATIENCE_AT_START

    def require_accuracy(self, needed_by: str) -> str:
        if self.accuracy_name is None:
            raise ConfigError(
                f"{needed_by} needs to know which reward says whether an answer is right. Name it with "
                f"--accuracy_reward. The rewards are: {', '.join(self.funcs) or 'none'}."
            )
        return self.accuracy_name

    def accuracy_only(self) -> "Scorer":
        name = self.require_accuracy("Measuring accuracy")
        url = self.flags.judge_url if name in self._judges else None
        return Scorer({name: self.funcs[name]}, flags=replace(self.flags, accuracy_reward=name, judge_url=url))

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
        if box_convention is None:
            self.golds.require_convention(group.example for group in groups)
        rewards = self.score_rows(rows, origins, box_convention, max_completion_length, **hooks)
        for name in (name for name in self._judges if None in rewards[name]):
            with limited(name, self.funcs[name], origins[0], 0):
                judge_server(self._judges[name]).require_working()
        unclaimed = {name: iter(values) for name, values in rewards.items()}
        return [self._scored(group, own, unclaimed) for group, own in pairs]

    def _scored(self, group: Group, texts: list[str], unclaimed: dict[str, Iterator[float | None]]) -> ScoredGroup:
        """The group takes the next values of each reward."""
        own = {name: list(islice(values, len(texts))) for name, values in unclaimed.items()}
        accuracy = own.get(self.accuracy_name or "", [None] * len(texts))
        bar = self.golds.right_threshold(self.accuracy_name, group.example)
        episodes = [completion.messages for completion in group.completions[: len(texts)]]
        rewards = {name: own[name] if name in own else zoom_bonuses(episodes, accuracy, bar) for name in self.funcs}
        # A judge applies to every completion, so its None is a failure. The other rewards alone would rank it low.
        weights, places = dict(zip(self.funcs, self.weights, strict=True)), range(len(texts))
        failed = [any(weights[name] and rewards[name][at] is None for name in self._judges) for at in places]
        terms = [[it * weights[name] for name in rewards if (it := rewards[name][at]) is not None] for at in places]
        return ScoredGroup(
            **vars(group),
            texts=texts,
            rewards=rewards,
            totals=[sum(terms[at]) if terms[at] and not failed[at] else None for at in places],
            accuracy=accuracy,
            failed=failed,
            right_threshold=bar,
        )

    def score_rows(
        self,
        rows: Sequence[dict[str, Any]],
        origins: list[str],
        box_convention: str | None = None,
        max_completion_length: int | None = None,
        **hooks: Any,
    ) -> dict[str, list[float | None]]:
        """Call each function once, except a `zoom` that follows from another. A row holds one completion's keywords."""
        hooks = {"trainer_state": None, "log_metric": unlogged, "log_extra": unlogged} | hooks
        names = dict.fromkeys(name for row in rows for name in row if name not in hooks)
        columns = {name: [row.get(name) for row in rows] for name in names}
        convention = self.flags.box_convention or box_convention or "original"
        settings = {"box_convention": convention, "max_completion_length": max_completion_length}
        batch = RewardCall(columns, origins, settings, self._grader_flags, hooks)
        called = {name: func for name, func in self.funcs.items() if name not in self._bonuses}
        return call_rewards(called, batch, self.flags.reward_deadline)

    def check_golds(self, examples: Any, box_convention: str | None = "original", skip: bool = False) -> Review:
        """Before a run, refuse `Example`s with a gold that will not grade as meant, and a judge that is not there.

        With `skip`, the caller drops the result's `bad` rows.
        """
        self.connect_judges()
        review = self.golds.review(examples)
        if self.accuracy_name in self.golds.kinds and len(examples) and not (review.graded or review.bad):
            raise DataError(
                f"`{self.accuracy_name}` can read no gold at all. Name their column with --solution_column."
            )
        if doubts := review.doubt_messages():
            raise DataError("\n".join(doubts))
        refuse_faults({} if skip else review.bad, len(examples))
        if box_convention is None:
            self.golds.require_convention(examples[index] for index in review.boxes_fit)
        return review

    def connect_judges(self) -> None:
        for flags in self._judges.values():
            judge_server(flags).connect()

    def check_rewarded(self, groups: Sequence[ScoredGroup]) -> None:
        """On each training batch: warn of a reward that gives only None, and stop if all of them keep doing so."""
        for group in groups if self.funcs else ():
            for name, values in [*group.rewards.items(), (None, group.totals)]:
                self._unrewarded[name] = self._unrewarded[name] + 1 if set(values) == {None} else 0
                if name and self._unrewarded[name] == PATIENCE_AT_START:
                    logger.warning(printable(f"The reward `{name}` was None for {PATIENCE_AT_START} prompts in a row."))
            self._patience = self._patience if self._unrewarded[None] else PATIENCE
        in_a_row = self._unrewarded[None]
        if in_a_row >= self._patience and in_a_row > len(groups):
            raise RewardError(
                f"Every reward ({', '.join(self.funcs)}) was None for the last {in_a_row} prompts, up to "
                f"{groups[-1].example.origin}{', or the judge failed' * bool(self._judges)}, so the model is learning "
                "nothing. Check the golds with `vlm-grpo check`, and what your rewards return with `vlm-grpo score`."
            )

    def _choose_accuracy(self) -> str | None:
        """By default our first grader, or else the only reward that could say whether an answer is right."""
        if (chosen := self.flags.accuracy_reward) is None:
            possible = [it for it in self.funcs if not isinstance(built_in(self.funcs[it]), FormReward | ZoomReward)]
            ours = [name for name in possible if built_in(self.funcs[name])]
            called_so = [name for name in possible if name in ("accuracy", "accuracy_reward")]
            return next(iter(ours + called_so + possible * (len(possible) == 1)), None)
        if (name := chosen.rpartition(":")[2]) not in self.funcs:
            raise ConfigError(
                f"accuracy_reward is {chosen!r}, which is not one of the rewards: {', '.join(self.funcs)}."
            )
        return name


def check_reward_flags(rewards: Sequence[Reward], flags: object) -> Scorer:
    """Refuse what a `Scorer` would, before any weights are loaded. The result lacks the reward models."""
    funcs, flags = named_functions(each for each in rewards if not isinstance(each, str)), flags_of(RewardFlags, flags)
    if len(funcs) < len(rewards):  # a reward model's name is not known yet
        flags = replace(flags, accuracy_reward=next(iter(funcs), None))
    (scorer := Scorer(funcs, flags=flags)).connect_judges()
    return scorer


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
