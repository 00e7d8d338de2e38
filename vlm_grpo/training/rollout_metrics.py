"""What is logged of a rollout: TRL's metrics under TRL's names, and ours. Every rank gets the same."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import nan
from statistics import fmean, stdev
from typing import Any

from trl.trainer.utils import redact_secrets

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.records import ScoredGroup
from vlm_grpo.rewards import find_answer
from vlm_grpo.tools.metrics import Counts, episode_counts, tool_metrics


@dataclass(frozen=True)
class _Summary:
    """A group without its images and text."""

    task: str
    rewards: dict[str, list[float | None]]
    totals: list[float | None]
    accuracy: list[float | None]
    lengths: list[int]
    truncated: list[bool]
    answers: list[str | None]
    gold: str | None
    tokens: int
    episodes: list[Counts]


def rollout_metrics(groups: Sequence[ScoredGroup], ranks: Ranks) -> tuple[dict[str, float], int]:
    """The metrics, and the rollout's tokens as TRL counts them."""
    everyone = ranks.concat([_summarise(group) for group in groups])
    lengths = [length for group in everyone for length in group.lengths]
    truncated = [cut for group in everyone for cut in group.truncated]
    ended = [length for length, cut in zip(lengths, truncated, strict=True) if not cut] or [0]
    metrics = {"completions/clipped_ratio": fmean(truncated)}
    for name, values in (("length", lengths), ("terminated_length", ended)):
        figures = {"mean": fmean(values), "min": min(values), "max": max(values)}
        metrics |= {f"completions/{figure}_{name}": value for figure, value in figures.items()}
    metrics |= _reward_metrics(everyone)
    for task in sorted({group.task for group in everyone} - {""}):
        own = [group for group in everyone if group.task == task]
        figures = _reward_metrics(own) | {"accuracy": _accuracy(own), "share": len(own) / len(everyone)}
        metrics |= {f"tasks/{task}/{name}": value for name, value in figures.items() if not name.endswith("std")}
    metrics |= tool_metrics([episode for group in everyone for episode in group.episodes])
    return metrics | {
        "frac_reward_zero_std": fmean(len(set(group.totals) - {None}) < 2 for group in everyone),
        "rollout/accuracy": _accuracy(everyone),
        "rollout/top_answer_share": _top_share([answer for group in everyone for answer in group.answers]),
        "rollout/top_gold_share": _top_share([group.gold for group in everyone]),
    }, sum(group.tokens for group in everyone)


def _reward_metrics(groups: Sequence[_Summary]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(name for group in groups for name in group.rewards):
        rewards = (value for group in groups for value in group.rewards.get(name, ()))
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = _mean_and_std(rewards)
    metrics["reward"], metrics["reward_std"] = _mean_and_std(value for group in groups for value in group.totals)
    return metrics


def _accuracy(groups: Sequence[_Summary]) -> float:
    return _mean_and_std(value for group in groups for value in group.accuracy)[0]


def rewards_own_metrics(pending: dict[str, list[float]], ranks: Ranks) -> dict[str, float]:
    """Empty what rewards gave `log_metric`. A name that one rank alone used is logged by all."""
    merged: dict[str, list[float]] = {}
    for name, value in ranks.concat([(name, float(value)) for name, values in pending.items() for value in values]):
        merged.setdefault(name, []).append(value)
    pending.clear()
    return {name: fmean(merged[name]) for name in sorted(merged)}


def fill_completions_table(
    table: dict[str, Any], groups: Sequence[ScoredGroup], extras: dict[str, list[Any]], with_images: bool, ranks: Ranks
) -> None:
    """Fill the table that TRL prints and uploads under `log_completions`. `groups` are in scoring order."""
    rows: list[dict[str, Any]] = [
        {
            "prompt": group.example.prompt,
            "completion": list(group.completions[at].messages or ())
            or (text if isinstance(group.example.prompt, str) else [{"role": "assistant", "content": text}]),
            "advantages": group.advantages[at] if group.advantages else 0.0,
            "images": group.prompt.images if with_images else None,
            "rewards": {name: nan if values[at] is None else values[at] for name, values in group.rewards.items()},
        }
        for group in groups
        for at, text in enumerate(group.texts)
    ]
    for at, row in enumerate(rows):
        row["extra"] = {name: values[at] for name, values in extras.items() if at < len(values)}
    rows = ranks.concat(redact_secrets(rows))  # a tool may have printed the environment
    for key in ("prompt", "completion", "advantages", *["images"] * with_images):
        table[key].extend(row[key] for row in rows)
    for key, blank in (("rewards", nan), ("extra", None)):  # each task of a mixture has its own
        for name in dict.fromkeys([*table[key], *(name for row in rows for name in row[key])]):
            table[key][name].extend(row[key].get(name, blank) for row in rows)


def _summarise(group: ScoredGroup) -> _Summary:
    completions = group.completions
    lengths = [sum(c.loss_mask) for c in completions]
    found = {text: (find_answer(text) or "")[:200] for text in set(group.texts)}
    answers: list[str | None] = [found[text] for text in group.texts]
    tokens = len(group.prompt.ids) * len(lengths) + sum(lengths)
    truncated = [completion.truncated for completion in completions]
    gold, episodes = group.example.solution, list(map(episode_counts, completions))
    scores = group.rewards, group.totals, group.accuracy
    return _Summary(group.example.task, *scores, lengths, truncated, answers, gold, tokens, episodes)


def _mean_and_std(values: Iterable[float | None]) -> tuple[float, float]:
    present = [value for value in values if value is not None]
    return fmean(present) if present else nan, stdev(present) if len(present) > 1 else nan


def _top_share(values: Sequence[str | None]) -> float:
    return max(Counter(value for value in values if value).values(), default=0) / len(values)
