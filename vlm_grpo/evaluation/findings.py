"""What `vlm-grpo eval` prints of a set: its figures, and what they show."""

from vlm_grpo.evaluation.evaluation import Evaluation
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.verdict import aligned, uses


def describe(vset: ValidationSet, result: Evaluation) -> str:
    metrics = result.metrics
    figures: dict[str, object] = {"accuracy": result.accuracy, "accuracy with prose": result.prose_accuracy}
    figures["no answer found"] = f"{metrics['no_answer']:.0%}"
    if result.commonest:
        figures["commonest answer"] = f"{result.commonest}  always {result.commonest_answer!r:.40}"
    if result.shuffled:
        figures |= {"images shuffled": result.shuffled, "gain from images": result.picture_gain}
    if result.frames_shuffled:
        figures |= {"frames shuffled": result.frames_shuffled, "gain from frame order": result.order_gain}
    if result.blanked:
        figures |= {"tool images blanked": result.blanked, "gain from tool images": result.tool_image_gain}
    if "tools/use_rate" in metrics:
        figures["tools"] = (
            f"used in {metrics['tools/use_rate']:.0%} of the episodes; {metrics['tools/call_frequency']:.2f} calls "
            f"per episode, of which {metrics['tools/failure_frequency']:.0%} failed"
        )
    ks = [name.partition("@")[2] for name in metrics if name.startswith("majority@")]
    for k in ks:
        figures[f"of {k}"] = "  ".join(
            f"{kind}@{k} {metrics[f'{kind}@{k}']:.3f}" for kind in ("pass", "majority", "worst")
        )
    figures |= {name: f"{value:.3f}" for name, value in metrics.items() if name.startswith("rewards/")}
    if sum(name.startswith("rewards/") for name in metrics) > 1:
        figures["weighted sum"] = f"{metrics['reward']:.3f}"
    drawn = (
        f"{vset.n} per row at temperature {vset.temperature:g}, top-p {vset.top_p:g}" if vset.temperature else "greedy"
    )
    return "\n  ".join([f"{vset.name}: {len(vset.examples):,} rows, {drawn}", *aligned(figures), *_findings(result)])


def _findings(result: Evaluation) -> list[str]:
    findings = []
    if result.commonest and (result.prose_accuracy or result.accuracy).low <= result.commonest.mean:
        findings.append("The model is not clearly better than one constant answer.")
    gains = {
        "the images": result.picture_gain,
        "the order of the frames": result.order_gain,
        "the tools' images": result.tool_image_gain,
    }
    findings += [uses(what, gain) for what, gain in gains.items() if gain]
    if (cut := result.metrics.get("tools/limit_rate/length", result.metrics["completions/clipped_ratio"])) >= 0.05:
        findings.append(f"{cut:.0%} of the completions were cut off at max_completion_length.")
    for limit, flag in (("turns", "max_tool_calling_iterations"), ("images", "max_tool_images")):
        if (share := result.metrics.get(f"tools/limit_rate/{limit}", 0)) >= 0.05:
            findings.append(f"{share:.0%} of the episodes were ended by {flag}.")
    if ungraded := result.metrics["ungraded_rows"]:
        findings.append(f"Left out, because the reward could not grade them: {ungraded:,.0f} row(s).")
    if failed := result.metrics["failed_completions"]:
        findings.append(f"Left out, because the reward failed on them: {failed:,.0f} completion(s).")
    return findings
