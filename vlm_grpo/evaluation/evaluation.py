"""A policy's score on one set, with its interval and its controls, and what they show."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vlm_grpo.errors import DataError
from vlm_grpo.evaluation.controls import ConstantAnswer, Control, beside, shuffled_frames, shuffled_images
from vlm_grpo.evaluation.intervals import Estimate, estimate
from vlm_grpo.evaluation.metrics import MarkedGroup, summarise
from vlm_grpo.evaluation.policy import Policy
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.stored import ControlName
from vlm_grpo.evaluation.verdict import aligned, uses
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
    on_groups: Callable[[list[MarkedGroup], ControlName | None], object] = lambda groups, control: None,
    *,
    shuffle_frames: bool = True,
    blank_tool_images: bool = True,
) -> Evaluation:
    """All passes use the same seeds, so only the pixels differ. `on_groups` sees every batch, with its control."""
    scorer = rewards if isinstance(rewards, Scorer) else Scorer(*policy.toolbox.with_rewards(rewards, None))
    reward = scorer.require_accuracy("An evaluation")
    constant = ConstantAnswer(vset.examples, scorer, policy.family, policy.sampling.max_tokens)

    def note(groups: list[MarkedGroup]) -> None:
        on_groups(groups, None)
        constant.note(groups)

    policy.engine.publish(0)
    rows = policy.answer(vset, scorer, seed, note)
    if not (graded := [row.outcome for row in rows if row.outcome]):
        raise DataError(
            f"The reward `{reward}` could grade no row of {vset.name!r}. Choose one that reads these golds with "
            "--reward_funcs, or name their column with --solution_column."
        )

    def measure(control: Control, is_wanted: bool) -> tuple[Estimate | None, Estimate | None]:
        if not is_wanted:
            return None, None
        changed = policy.answer(vset, scorer, seed, lambda groups: on_groups(groups, control.name), control)
        return beside([row.outcome for row in rows], changed)

    with_tool_images = [row.index for row in rows if any(episode.images for episode in row.episodes)]
    return Evaluation(
        estimate([each.accuracy for each in graded]),
        constant.answer,
        constant.score(rows, policy.ranks),
        *measure(shuffled_images(vset.examples, rows, seed), shuffle_images),
        summarise(rows, vset.n),
        *measure(shuffled_frames(rows, seed), shuffle_frames),
        *measure(Control("tool_images_blanked", with_tool_images), blank_tool_images),
        estimate([each.prose_accuracy for each in graded]),
    )


def describe(vset: ValidationSet, result: Evaluation) -> str:
    """What `vlm-grpo eval` prints of a set."""
    findings = []
    figures: dict[str, object] = {"accuracy": result.accuracy, "accuracy with prose": result.prose_accuracy}
    figures["no answer found"] = f"{result.metrics['no_answer']:.0%}"
    if result.commonest:
        figures["commonest answer"] = f"{result.commonest}  always {result.commonest_answer!r:.40}"
        if (result.prose_accuracy or result.accuracy).low <= result.commonest.mean:
            findings.append("The model is not clearly better than one constant answer.")
    for label, score, source, gain, subject in (
        ("images shuffled", result.shuffled, "images", result.picture_gain, "the images"),
        ("frames shuffled", result.frames_shuffled, "frame order", result.order_gain, "the order of the frames"),
        ("tool images blanked", result.blanked, "tool images", result.tool_image_gain, "the tools' images"),
    ):
        if gain:
            figures |= {label: score, f"gain from {source}": gain}
            findings.append(uses(subject, gain))
    sampled = f"{vset.n} per row at temperature {vset.temperature:g}, top-p {vset.top_p:g}"
    title = f"{vset.name}: {len(vset.examples):,} rows, {sampled if vset.temperature else 'greedy'}"
    return "\n  ".join([title, *aligned(figures | _figures(result.metrics)), *findings, *_caveats(result.metrics)])


def _figures(metrics: dict[str, float]) -> dict[str, str]:
    figures = {}
    if "tools/use_rate" in metrics:
        figures["tools"] = (
            f"used in {metrics['tools/use_rate']:.0%} of the episodes; {metrics['tools/call_frequency']:.2f} calls "
            f"per episode, of which {metrics['tools/failure_frequency']:.0%} failed"
        )
    for k in (name.removeprefix("majority@") for name in metrics if name.startswith("majority@")):
        names = f"pass@{k}", f"majority@{k}", f"worst@{k}"
        figures[f"of {k}"] = "  ".join(f"{name} {metrics[name]:.3f}" for name in names)
    rewards = {name: f"{value:.3f}" for name, value in metrics.items() if name.startswith("rewards/")}
    return figures | rewards | ({"weighted sum": f"{metrics['reward']:.3f}"} if len(rewards) > 1 else {})


def _caveats(metrics: dict[str, float]) -> Iterator[str]:
    if (cut := metrics.get("tools/limit_rate/length", metrics["completions/clipped_ratio"])) >= 0.05:
        yield f"{cut:.0%} of the completions were cut off at max_completion_length."
    for limit, flag in (("turns", "max_tool_calling_iterations"), ("images", "max_tool_images")):
        if (share := metrics.get(f"tools/limit_rate/{limit}", 0)) >= 0.05:
            yield f"{share:.0%} of the episodes were ended by {flag}."
    if ungraded := metrics["ungraded_rows"]:
        yield f"Left out, because the reward could not grade them: {ungraded:,.0f} row(s)."
    if failed := metrics["failed_completions"]:
        yield f"Left out, because the reward failed on them: {failed:,.0f} completion(s)."
