"""A policy's score on one set, with its interval and its controls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm_grpo.errors import DataError
from vlm_grpo.evaluation.controls import Changed, ConstantAnswer, shuffled_frames, shuffled_images
from vlm_grpo.evaluation.intervals import Estimate, estimate
from vlm_grpo.evaluation.policy import Policy
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.stored import Control
from vlm_grpo.rewards import Scorer
from vlm_grpo.rewards.registry import Reward


@dataclass(frozen=True)
class Evaluation:
    """Each gain is the accuracy minus the control before it, paired by row."""

    accuracy: Estimate
    commonest_answer: str | None  # None where the set has no golds
    commonest: Estimate | None  # the score of always giving it
    shuffled: Estimate | None  # None where no row can be given pictures other than its own
    picture_gain: Estimate | None
    metrics: dict[str, float]  # as in validation during training
    frames_shuffled: Estimate | None = None  # None where no row has a video
    order_gain: Estimate | None = None
    blanked: Estimate | None = None  # None where no tool returned an image
    tool_image_gain: Estimate | None = None
    prose_accuracy: Estimate | None = None  # with answers in plain prose read too


def evaluate(
    policy: Policy,
    vset: ValidationSet,
    rewards: Scorer | Sequence[Reward],
    seed: int = 0,
    shuffle_images: bool = True,
    on_groups: Callable[[list[Any], Control | None], None] | None = None,
    *,
    shuffle_frames: bool = True,
    blank_tool_images: bool = True,
) -> Evaluation:
    """All passes use the same seeds, so only the pixels differ. `on_groups` sees every batch, with its control."""
    scorer = rewards if isinstance(rewards, Scorer) else Scorer(*policy.toolbox.with_rewards(rewards, None))
    reward = scorer.require_accuracy("An evaluation")
    report = on_groups or (lambda groups, control: None)
    constant = ConstantAnswer(vset.examples, scorer, policy.family, policy.sampling.max_tokens)

    def note(groups: list[Any]) -> None:
        report(groups, None)
        constant.note(groups)

    plain = policy.answer(vset, scorer, seed, note)
    rows, examples = plain.rows, vset.examples
    if not (graded := [row.outcome for row in rows if row.outcome]):
        raise DataError(
            f"The reward `{reward}` could grade no row of {vset.name!r}. Choose one that reads these golds with "
            "--reward_funcs, or name their column with --solution_column."
        )

    def control(name: Control, is_wanted: bool, changed: Changed) -> tuple[Estimate | None, Estimate | None]:
        if not (is_wanted and changed.rows):
            return None, None
        shown, blank = replace(vset, examples=changed), name == "tool_images_blanked"
        again = policy.answer(shown, scorer, seed, lambda groups: report(groups, name), changed.rows, blank)
        return again.beside([row.outcome for row in rows])

    return Evaluation(
        estimate([each.accuracy for each in graded]),
        constant.answer,
        constant.score(rows, policy.ranks),
        *control("images_shuffled", shuffle_images, shuffled_images(examples, rows, seed)),
        plain.metrics,
        *control("frames_shuffled", shuffle_frames, shuffled_frames(examples, rows, seed)),
        *control("tool_images_blanked", blank_tool_images, Changed(examples, [r.index for r in rows if r.tool_images])),
        estimate([each.prose_accuracy for each in graded]),
    )
