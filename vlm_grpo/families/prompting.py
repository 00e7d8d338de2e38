"""A row's prompt as text, and the start of the model's turn, in agreement with the chat template."""

import re

from vlm_grpo.data.layouts.chat import marked_text, unmarked
from vlm_grpo.errors import DataError
from vlm_grpo.families.template import Template
from vlm_grpo.markers import ANSWER, END_THINK, THINK, instructions, is_begun, is_thinking, opening_of, opening_words
from vlm_grpo.records import Example

TEMPLATED = re.compile(  # it opens a chat, and gives the model its turn
    r"\s*(?:<\|(?:im_start|begin_of_text|system|user)\|>|<\|turn>|<bos>|<s>|<start_of_turn>|\[gMASK]|\[INST])"
    r".*(?:[>|\n](?:[Aa]ssistant|model)\b|\[/INST])",
    re.DOTALL,
)


def prompt_text(template: Template, example: Example) -> str:
    """With one placeholder per image."""
    prompt, words = example.prompt, opening_words(example.prompt)
    own, offer = template.for_prompt(prompt), template.with_tools and template.with_tools(example)
    templated = None if isinstance(prompt, str) else _already_templated(template, example)
    if offer and (isinstance(prompt, str) or templated or words):
        raise DataError(
            f"{example.origin}: tools need the chat template to write the whole prompt. Give it as a list of turns "
            'that ends with the user\'s, such as [{"role": "user", "content": "..."}].'
        )
    if isinstance(prompt, str) or templated:
        return templated or template.render(prompt)
    turns = prompt[:-1] if is_begun(prompt) else prompt
    text = offer(turns) if offer else own.render(turns)
    opening, asks = opening_of(text), THINK in instructions(prompt)
    if asks and END_THINK in opening:
        raise _thinking_is_off(example)
    if not words:
        return text
    is_reasoning = asks and is_thinking(opening) and not opening_of("", words)
    return text + continuation(own, example, opening, THINK * is_reasoning + own.without_structure(words))


def continuation(template: Template, example: Example, opening: str, words: str) -> str:
    """`words` as the model would write them after `opening`, which is from `opening_of`: no block is opened twice."""
    if ANSWER in opening:
        words = words.rpartition(ANSWER)[2]
    elif is_thinking(opening):
        has_thought = THINK in words or END_THINK in words
        words = words.replace(THINK, "", 1).lstrip() if has_thought else f"\n{END_THINK}\n\n{words}"
    elif END_THINK in opening and (THINK in words or END_THINK in words):
        raise _thinking_is_off(example)
    gap = "" if opening or isinstance(example.prompt, str) else template.around_answer[0]
    return template.in_own_markers(gap + words)


def _thinking_is_off(example: Example) -> DataError:
    return DataError(
        f"{example.origin}: its prompt or its answer has a {THINK} block, and the chat template has closed that "
        """already. Pass --chat_template_kwargs '{"enable_thinking": true}', or take the block out of both. The """
        "default prompt has one: replace it with --question_template."
    )


def _already_templated(template: Template, example: Example) -> str | None:
    """Beside images, a plain string has become a user turn. If this model's template wrote it, it is the prompt."""
    assert isinstance(example.prompt, list)
    text = re.sub("^(?:<image>|<video>)*", "", marked_text(example.prompt[-1]))
    is_question = TEMPLATED.match(example.problem)  # which instructions may have been added to
    if not (is_question or TEMPLATED.match(text)):
        return None
    is_whole = len(example.prompt) == 1 and not (
        is_question and unmarked(text, True) != unmarked(example.problem, True)
    )
    media = {"image_token": example.images, "video_token": example.videos}
    fits = all(text.count(getattr(template.processor, name, "\0")) == len(each) for name, each in media.items())
    if is_whole and fits and template.after_question in text:
        return text
    raise DataError(
        f"{example.origin}: its question is already in a chat template, and would be put in one again. Give the bare "
        "question. A `prompt` may stay templated if this model's processor wrote it, with a placeholder per image, "
        "and there is no system_prompt or question_template."
    )
