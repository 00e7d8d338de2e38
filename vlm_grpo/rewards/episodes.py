"""Episodes as rewards see them, and the rewards that need more than the last turn."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from vlm_grpo.records import Completion, Message
from vlm_grpo.rewards.attempts import completion_text

# Columns that only our own rewards get.
AS_WRITTEN, OWN_REWARD = "completions as written", "environment's reward"


def last_text(completion: Completion) -> str:
    """The last turn, without its tool calls: the numbers of a box must not be taken for an answer."""
    assert completion.messages
    last = completion.messages[-1]
    return completion_text([last]) if last.get("tool_calls") else completion.turns[-1].text


def episode_columns(completion: Completion) -> dict[str, Any]:
    """As in TRL, `completions` are all assistant and tool messages, and `environments` the objects themselves."""
    opening = completion.turns[0].reply if not completion.turns[0].ids else None
    images = iter(media.image for media in completion.media[len(opening.media) if opening else 0 :])

    def with_images(message: Message) -> Message:
        if not isinstance(content := message["content"], list):
            return dict(message)
        return message | {
            "content": [part | {"image": next(images)} if part["type"] == "image" else part for part in content]
        }

    messages = [with_images(message) for message in completion.messages or ()]
    columns = {
        "completions": messages,
        "completion_ids": completion.ids[len(opening.ids) if opening else 0 :],
        AS_WRITTEN: [*messages[:-1], {"role": "assistant", "content": last_text(completion)}],
    }
    if completion.environment_name is None:
        return columns
    # A checkpoint holds an environment's plain attributes, and not the object.
    lease, state = completion.environment, completion.environment_state or {}
    return columns | {
        "environments": SimpleNamespace(**state) if lease is None else lease.environment,
        OWN_REWARD: {completion.environment_name: completion.environment_reward},
    }


class EnvironmentReward:
    """What `get_reward` returned when the episode ended. None in the episodes of another class."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, completions: list[Any], **kwargs: Any) -> list[float | None]:
        return [(own or {}).get(self.__name__) for own in kwargs.get(OWN_REWARD) or [None] * len(completions)]


def zoom_bonuses(episodes: Sequence[object], accuracies: list[float | None], threshold: float) -> list[float | None]:
    pairs = zip(episodes, accuracies, strict=True)
    return [None if value is None else float(value >= threshold and _saw_image(turns)) for turns, value in pairs]


def _saw_image(turns: object) -> bool:
    results = [turn["content"] for turn in turns if turn["role"] == "tool"] if isinstance(turns, list | tuple) else []
    return any(part.get("type") == "image" for parts in results if isinstance(parts, list) for part in parts)
