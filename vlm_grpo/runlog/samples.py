"""A scored group as people read it: thumbnails, the question, and each completion with its rewards."""

import math
from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.clips import Clip
from vlm_grpo.records import ScoredGroup
from vlm_grpo.rewards import find_answer
from vlm_grpo.rewards.attempts import question_text
from vlm_grpo.runlog.episodes import SampledTurn, image_side, sample_turns
from vlm_grpo.runlog.files import finite
from vlm_grpo.runlog.text import shorten
from vlm_grpo.runlog.thumbnails import thumbnail

THUMBNAIL_SIDE = 448
MAX_IMAGES = 8
FRAME_SIDE = 224
STRIP_FRAMES = 8
MAX_CLIPS = 4
DISPUTED_TOKENS, CONTEXT_CHARACTERS = 6, 30


@dataclass(frozen=True)
class SampledCompletion:
    text: str  # of an episode, the last turn
    answer: str | None
    right: bool | None  # None where no reward could judge it
    rewards: dict[str, float | None]
    total: float | None
    advantage: float | None  # None in validation
    tokens: int  # all that follow the prompt
    truncated: bool
    turns: list[SampledTurn] = field(default_factory=list)  # empty unless it is an episode
    ending: str | None = None
    tool_tokens: int = 0  # those of `tokens` that the model did not write
    disputed: list[list[Any]] = field(default_factory=list)  # the text before, a token, and teacher minus student


@dataclass(frozen=True)
class SampledClip:
    thumbnails: list[str]  # of evenly spread frames, the first and the last among them
    times: list[float]  # of each thumbnail, in seconds
    frame_count: int  # that the model saw


@dataclass(frozen=True)
class SampledGroup:
    origin: str
    question: str
    gold: str | None
    thumbnails: list[str]  # JPEG, in base64
    image_count: int  # can be more than there are thumbnails
    completions: list[SampledCompletion]
    clips: list[SampledClip] = field(default_factory=list)
    clip_count: int = 0  # can be more than there are clips
    task: str = ""

    @classmethod
    def read(cls, record: dict[str, Any]) -> "SampledGroup":
        """Version 1 has no turns and no clips, and version 2 no task and no disputed tokens."""
        completions = [
            SampledCompletion(**each | {"turns": [SampledTurn.read(turn) for turn in each.get("turns", [])]})
            for each in record["completions"]
        ]
        clips = [SampledClip(**each) for each in record.get("clips", [])]
        parts: dict[str, Any] = {"completions": completions, "clips": clips}
        return cls(**record | parts)


def sample_group(group: ScoredGroup) -> SampledGroup:
    return SampledGroup(
        *asked(group),
        thumbnails=[thumbnail(media.image, THUMBNAIL_SIDE) for media in group.prompt.media[:MAX_IMAGES]],
        image_count=len(group.prompt.media),
        completions=[_sample_completion(group, index) for index in range(len(group.texts))],
        clips=[_sample_clip(clip) for clip in group.prompt.clips[:MAX_CLIPS]],
        clip_count=len(group.prompt.clips),
        task=group.example.task,
    )


def _sample_completion(group: ScoredGroup, index: int) -> SampledCompletion:
    completion = group.completions[index]
    answer = find_answer(group.texts[index])
    return SampledCompletion(
        text=shorten(group.texts[index]),
        answer=None if answer is None else shorten(answer, 240),
        right=group.right[index],
        rewards={name: finite(values[index]) for name, values in group.rewards.items()},
        total=finite(group.totals[index]),
        advantage=finite(group.advantages[index]) if group.advantages else None,
        tokens=len(completion.ids),
        truncated=bool(completion.truncated),
        turns=sample_turns(completion, group.prompt, image_side(group)),
        ending=completion.ending,
        tool_tokens=completion.loss_mask.count(0),
        disputed=_disputed(group.disagreement[index]) if group.disagreement else [],
    )


def _disputed(pieces: list[tuple[str, float]]) -> list[list[Any]]:
    """The tokens that the teacher finds least likely beside the student, the worst first."""
    places = sorted(
        (at for at, (_, gap) in enumerate(pieces) if -math.inf < gap <= -0.05), key=lambda at: pieces[at][1]
    )
    return [
        ["".join(text for text, _ in pieces[:at])[-CONTEXT_CHARACTERS:], pieces[at][0], round(pieces[at][1], 2)]
        for at in places[:DISPUTED_TOKENS]
    ]


def _sample_clip(clip: Clip) -> SampledClip:
    count = len(clip.frames)
    kept = sorted({round(place * (count - 1) / (STRIP_FRAMES - 1)) for place in range(STRIP_FRAMES)})
    times = [round(float(clip.timestamps[at]), 2) for at in kept]
    return SampledClip([thumbnail(clip.frames[at], FRAME_SIDE) for at in kept], times, count)


def asked(group: ScoredGroup) -> tuple[str, str, str | None]:
    """The row's origin, its question and its reference answer."""
    example = group.example
    question = example.problem or question_text({"prompt": example.prompt})
    gold = None if example.solution is None else shorten(str(example.solution))
    return example.origin, shorten("\n".join(filter(None, [question, group.prompt.observation]))), gold
