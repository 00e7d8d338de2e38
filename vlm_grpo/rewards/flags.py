"""The reward flags that `train`, `eval`, `check` and `score` share."""

from dataclasses import dataclass

from vlm_grpo.flags import HARMLESS, RESCORES, between, flag
from vlm_grpo.rewards.graders.coordinates import BOX_FORMATS, CONVENTIONS, GOLD_CONVENTIONS, IOU_THRESHOLD, POINT_RADIUS


@dataclass(kw_only=True)
class RewardFlags:
    accuracy_reward: str | None = flag(
        None,
        "Which of the rewards says whether an answer is right (default: the first built-in grader, or your only one).",
        on_resume=RESCORES,
    )
    right_threshold: float | None = flag(
        None,
        "The accuracy reward from which an answer counts as right (default: the grader's own; 1 for your own).",
        between(-1e15, 1e15),
        RESCORES,
    )
    golds_as_written: bool = flag(
        False, "Do not stop at references that could mean two things: grade them as they are.", on_resume=HARMLESS
    )
    reward_deadline: float = flag(
        900.0,
        "Seconds that your own reward may take on one batch before the run saves and stops. 0 is no limit.",
        between(0, 1e8),
        HARMLESS,
    )

    # Boxes and points
    box_convention: str | None = flag(
        None,
        "The coordinates that the model writes (default: those of its family, if known).",
        on_resume=RESCORES,
        choices=CONVENTIONS,
    )
    gold_box_convention: str = flag(
        "original",
        "The coordinates of the references: pixels of the original image, 0 to 1000, or 0 to 1.",
        on_resume=RESCORES,
        choices=GOLD_CONVENTIONS,
    )
    gold_box_format: str = flag(
        "xyxy", "A reference box is two corners, or a corner and a size.", on_resume=RESCORES, choices=BOX_FORMATS
    )
    iou_threshold: float = flag(IOU_THRESHOLD, "The IoU from which a box is right.", between(0, 1), RESCORES)
    point_radius: float = flag(
        POINT_RADIUS, "How far a point may be from its reference, in original pixels.", between(0, 1e6), RESCORES
    )

    # The judge
    judge_url: str | None = flag(
        None, "The OpenAI-compatible server of the `judge` reward, as http://HOST:PORT/v1.", on_resume=HARMLESS
    )
    judge_model: str | None = flag(None, "The judge's model (default: the server's only one).", on_resume=RESCORES)
    judge_api_key_env: str | None = flag(
        None, "The environment variable that holds the server's key (default: no key).", on_resume=HARMLESS
    )
    judge_rubric: str | None = flag(
        None, "How to score, as text or a file (default: does it match the reference?).", on_resume=RESCORES
    )
    judge_max_score: int = flag(
        1, "The judge gives a whole number from 0 to this, and the reward is divided by it.", between(1, 100), RESCORES
    )
    judge_images: bool = flag(False, "Send the judge the images, as the policy saw them.", on_resume=RESCORES)
    judge_after: str | None = flag(
        None, "A built-in grader. Answers that it accepts score 1 and are not sent to the judge.", on_resume=RESCORES
    )
    judge_concurrency: int = flag(8, "The most open requests to the judge, per rank.", between(1, 1000), HARMLESS)
    judge_timeout: float = flag(60.0, "Seconds for one request to the judge.", between(0.001, 1e6), HARMLESS)
    judge_retries: int = flag(
        2, "Retries after a time-out, a lost connection, a rate limit or a server error.", between(0, 100), HARMLESS
    )
