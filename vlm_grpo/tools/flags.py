"""The flags about tools that `train`, `eval` and `sft` share."""

from dataclasses import dataclass

from vlm_grpo.flags import HARMLESS, RESCORES, between, flag

CALL_FORMATS = ("auto", "hermes")


@dataclass(kw_only=True)
class OfferFlags:
    """What a prompt says about the tools."""

    tools: list[str] | None = flag(
        None, "Functions that the model may call: `zoom`, or file.py:function.", on_resume=RESCORES
    )
    environment: list[str] | None = flag(
        None,
        "A class whose methods are tools: `zoom`, or file.py:Class. Several, as NAME=CLASS, are chosen by a row's "
        "`environment` column.",
        on_resume=RESCORES,
    )
    tool_call_format: str = flag(
        "auto", "`auto`: the chat template's own, if it has one. `hermes`: JSON in <tool_call>.", choices=CALL_FORMATS
    )


@dataclass(kw_only=True)
class ToolFlags(OfferFlags):
    max_tool_calling_iterations: int | None = flag(
        None, "The most turns of an episode whose tool calls are run (default: no limit).", between(0, 1e6), RESCORES
    )
    max_tool_images: int = flag(
        8, "The most images that tools may add to an episode. It ends if they add more.", between(0, 1000)
    )
    tool_timeout: float = flag(
        60.0, "Seconds after which a tool's result is an error. 0 is no limit.", between(0, 1e6), HARMLESS
    )
    tool_concurrency: int = flag(64, "The most tool calls that run at once, per rank.", between(1, 10_000), HARMLESS)
    zoom_pixels: int = flag(
        512 * 512, "`zoom` scales each crop to this many pixels, within max_pixels.", between(64, 1e8), RESCORES
    )
