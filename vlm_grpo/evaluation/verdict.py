"""Did training help? One answer, for `vlm-grpo compare` and for the end of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from vlm_grpo.evaluation.intervals import Estimate, difference, estimate
from vlm_grpo.evaluation.outcomes import Outcome


@dataclass(frozen=True)
class Verdict:
    names: tuple[str, str]
    pairs: Sequence[tuple[Outcome, Outcome]]  # before and after, for the rows that are graded in both
    # The controls, as in an `Evaluation` of the later model
    commonest_answer: str | None = None
    commonest: Estimate | None = None
    shuffled: Estimate | None = None
    picture_gain: Estimate | None = None
    best_of: int = 1  # the models among which these rows chose the later one

    def scores(self, figure: str = "accuracy") -> tuple[list[float], list[float]]:
        return [getattr(a, figure) for a, _ in self.pairs], [getattr(b, figure) for _, b in self.pairs]

    @cached_property
    def gain(self) -> Estimate:
        before, after = self.scores()
        return difference(after, before, self.best_of)

    @cached_property
    def prose_gain(self) -> Estimate:
        """The part of the gain that is knowledge, and not format."""
        before, after = self.scores("prose_accuracy")
        return difference(after, before, self.best_of)

    @property
    def beats_constant(self) -> bool:
        known = estimate(self.scores("prose_accuracy")[1], self.best_of)
        return self.commonest is None or known.low > self.commonest.mean

    @property
    def result(self) -> str:
        if min(self.gain.high, self.prose_gain.high) < 0:
            return "worse"
        return "better" if min(self.gain.low, self.prose_gain.low) > 0 and self.beats_constant else "unclear"

    def figures(self) -> dict[str, str]:
        a, b = self.names
        figures = {name: str(estimate(scores)) for name, scores in zip(self.names, self.scores(), strict=True)}
        figures[f"{b} minus {a}"] = f"{self.gain:+}"
        figures["fixed"] = f"{sum(after.solved > before.solved for before, after in self.pairs):,}"
        figures["broken"] = f"{sum(after.solved < before.solved for before, after in self.pairs):,}"
        figures["no answer found"] = "{:.0%} to {:.0%}".format(*map(fmean, self.scores("unanswered")))
        figures["accuracy with prose"] = "{:.3f} to {:.3f}".format(*map(fmean, self.scores("prose_accuracy")))
        figures["gain with prose"] = f"{self.prose_gain:+}"
        if self.commonest:
            figures["commonest answer"] = f"{self.commonest}  always {self.commonest_answer!r:.40}"
        if self.shuffled:
            figures |= {"images shuffled": str(self.shuffled), "gain from images": f"{self.picture_gain:+}"}
        return figures

    def findings(self) -> list[str]:
        """The first is the answer."""
        (a, b), gain = self.names, self.gain
        findings = [f"{b} is {self.result} than {a}."] * (self.result != "unclear")
        if not findings and gain.low <= 0:
            findings.append("No clear difference: the interval includes 0.")
        elif not findings and self.prose_gain.low <= 0:
            findings.append(f"No clear gain in knowledge: with answers in prose read too, {b} is level with {a}.")
        if not self.beats_constant:
            findings.append(f"{b} is not clearly better than always answering {self.commonest_answer!r:.40}.")
        if abs(from_format := gain.mean - self.prose_gain.mean) >= 0.0005:
            findings.append(f"Of the change of {gain.mean:+.3f}, {from_format:+.3f} is format.")
        if self.picture_gain:
            findings.append(uses("the images", self.picture_gain))
        if self.best_of > 1:
            findings.append(
                f"{b} is the best of {self.best_of} on these rows, which flatters it. The gains' intervals are "
                "widened to allow for that."
            )
        return [finding[0].upper() + finding[1:] for finding in findings]

    def __str__(self) -> str:
        return "\n  ".join([f"{len(self.pairs):,} rows", *aligned(self.figures()), *self.findings()])


def uses(what: str, gain: Estimate) -> str:
    return f"{'The' if gain.low > 0 else 'No clear sign that the'} model uses {what}."


def aligned(figures: Mapping[str, object]) -> list[str]:
    width = max(map(len, figures))
    return [f"{label:{width}}  {value}" for label, value in figures.items()]
