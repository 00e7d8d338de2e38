"""The tokens that tools and environments add to an episode."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from os.path import commonprefix

from vlm_grpo.errors import DataError
from vlm_grpo.families import Family
from vlm_grpo.families.prompting import prompt_text
from vlm_grpo.records import Example, Prompt, Span
from vlm_grpo.tools.dialects import Dialect
from vlm_grpo.tools.environments import ToolError
from vlm_grpo.tools.results import ToolResult, joined, parts_of


def reply_span(
    family: Family, dialect: Dialect, example: Example, results: Sequence[ToolResult], stop_ids: Collection[int]
) -> Span:
    """What follows a turn whose calls gave these results. Earlier tokens are never tokenised again."""
    images = [image for result in results for image in result.images]
    family.check_sees(example, images, "a tool returned an image")
    text = dialect.reply([result.message for result in results])
    if images and text.count(family.processor.image_token) != len(images):
        raise ToolError(
            f"{example.origin}: a tool returned an image, and this chat template leaves images out of a tool's result. "
            "Pass --tool_call_format hermes, which puts them in a user turn."
        )
    span = family.encode_reply(example, text, images)
    crops = [crop for result in results for crop in result.crops]
    span = replace(span, media=[replace(media, crop=crop) for media, crop in zip(span.media, crops, strict=True)])
    return _less(span, 1) if span.ids[0] in stop_ids else span  # GLM's result opens with the token that it stops on


def open_group(family: Family, prompt: Prompt, observations: Sequence[ToolResult | None]) -> tuple[Prompt, list[Span]]:
    """Append what each member's `reset` returned to the last message: the shared prompt, and how each goes on.

    If they all got the same, it is part of the shared prompt, and there are no openings.
    """
    example, template = prompt.example, family.template
    for each in filter(None, observations):
        family.check_sees(example, each.images, "`reset` returned an image")
        family.check_not_huge(example, each.text, "what `reset` returned")
    if all(each == observations[0] for each in observations):
        if observations[0] is None:
            return prompt, []
        prompt = family.encode(_observed(family, example, observations[0]))
        return replace(prompt, example=example, observed=True, observation=observations[0].text), []
    texts = [prompt_text(template, _observed(family, example, each)) for each in (None, *observations)]
    start = template.after_special_tokens(commonprefix(texts))  # so the row's images are not prepared again
    own = template.tokenize(texts[0][start:])
    spans = [
        family.encode_reply(example, text[start:], each.images if each else [])
        for text, each in zip(texts[1:], observations, strict=True)
    ]
    shared = len(commonprefix([own[:-1], *(span.ids[:-1] for span in spans)]))  # type: ignore[type-var]
    prompt, spans = prompt.shortened(len(own) - shared), [_less(span, shared) for span in spans]
    longest = len(prompt.ids) + max(len(span.ids) for span in spans)
    if longest > (family.max_prompt_length or longest):
        raise DataError(
            f"{example.origin}: with what `reset` returned, the prompt is {longest:,} tokens, over max_prompt_length="
            f"{family.max_prompt_length}. Return less, or raise the limit."
        )
    return prompt, spans


def _observed(family: Family, example: Example, observation: ToolResult | None) -> Example:
    if observation is None:
        return example
    assert isinstance(example.prompt, list)
    *earlier, last = example.prompt
    parts = joined([*parts_of(last), *family.template.as_text(parts_of(observation.message))])
    return replace(example, prompt=[*earlier, last | {"content": parts}], images=[*example.images, *observation.images])


def _less(span: Span, tokens: int) -> Span:
    """Without its first `tokens`, which are text."""
    positions = None if span.positions is None else span.positions[:, tokens:] - tokens
    return replace(span, ids=span.ids[tokens:], engine_ids=(span.engine_ids or span.ids)[tokens:], positions=positions)
