"""Supervised batches: GRPO's prompt, then the worked answer or the recorded episode as the model would sample it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlm_grpo.data import worked_answer
from vlm_grpo.errors import DataError
from vlm_grpo.families import Family
from vlm_grpo.families.prompting import continuation
from vlm_grpo.markers import ANSWER, END_THINK, THINK, instructions, opening_of, opening_words, text_of, with_think_tags
from vlm_grpo.packing.logps import padded_rows
from vlm_grpo.records import Completion, Example, Prompt
from vlm_grpo.tools.recorded import Recordings


@dataclass
class Collator:
    family: Family
    max_length: int | None = None
    recordings: Recordings | None = None  # for rows with tool calls
    stop_ids: tuple[int, ...] = ()  # the model's, if it has more than the tokenizer's
    dummy_image: bool = False
    pad_to_multiple_of: int | None = None

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        rows = [self.encode(example) for example in examples]
        return padded_rows(self.family, rows, dummy_image=self.dummy_image, pad_to_multiple_of=self.pad_to_multiple_of)

    def encode(self, example: Example) -> tuple[Prompt, Completion]:
        """The prompt, and its target with the stop token."""
        prompt = self.family.encode(example)
        written = str(example.episode or worked_answer(example))
        self.family.check_not_huge(example, written, "the answer", "max_length", self.max_length)
        if example.episode:
            assert self.recordings
            target = self.recordings.completion(ending_as_asked(example), self.stop_ids)
        else:
            target = Completion.of(self._answer(example, prompt), None, truncated=False)
        if self.max_length is not None and len(prompt.ids) + len(target.ids) > self.max_length:
            raise DataError(
                f"{example.origin}: the prompt ({len(prompt.ids):,} tokens) and its answer ({len(target.ids):,}) are "
                f"over max_length={self.max_length}. Raise the limit, or pass --skip_bad_rows."
            )
        return prompt, target

    def _answer(self, example: Example, prompt: Prompt) -> list[int]:
        answer, words = worked_answer(example), opening_words(example.prompt)
        if not answer or answer == words:
            raise DataError(
                f"{example.origin} has no answer to train on. Give it a `worked_answer`, or pass --skip_bad_rows."
            )
        template, eos_id = self.family.template.for_prompt(example.prompt), self.family.tokenizer.eos_token_id
        # Rendering a plain string keeps an image placeholder that the answer spells out from becoming a real one.
        answer = template.render(as_asked(example, answer))
        answer = continuation(template, example, opening_of(prompt.text, words), answer)
        closing = [] if isinstance(example.prompt, str) else template.tokenize(template.around_answer[1])[:1]
        return [*template.tokenize(answer), closing[0] if closing and closing[0] in self.stop_ids else eos_id]


def as_asked(example: Example, answer: str) -> str:
    """Untagged text, other than the reference answer itself, is the reasoning. Reasoning is never made up."""
    asked, gold = instructions(example.prompt), example.solution or ""
    thought, closed, said = with_think_tags(answer).rpartition(END_THINK)
    if not closed and (THINK in asked or ANSWER in asked):
        thought, tag, rest = said.partition(ANSWER)
        thought, said = "" if thought.strip() == gold else thought, tag + rest or gold
        if not said or (THINK in asked and not thought.strip()):
            raise DataError(
                f"{example.origin}: the prompt asks for tags around {'reasoning' if said else 'a final answer'}, and "
                "the row has none to teach. Give it a `worked_answer` with both, or ask for less, in `train` too: "
                "--question_template '{question} Put the answer in <answer> tags.'"
            )
        if THINK in asked:
            thought, closed = THINK + thought.strip().removeprefix(THINK), END_THINK
    if ANSWER in asked and ANSWER not in said:
        said = f"{ANSWER}{said.strip()}</answer>"
    elif "\\boxed{}" in asked and "\\boxed" not in said and ANSWER not in said and gold:
        said = ("" if said.strip() == gold else f"{said}\n") + f"\\boxed{{{gold}}}"
    return thought + closed + said


def ending_as_asked(example: Example) -> Example:
    """The same for a recorded episode's last turn."""
    *earlier, last = example.episode
    if last["role"] != "assistant" or last.get("tool_calls"):
        return example
    thought = f"{THINK}{last['reasoning_content']}{END_THINK}" if last.get("reasoning_content") else ""
    said = as_asked(example, thought + text_of(last))
    return replace(example, episode=[*earlier, last | {"content": said.removeprefix(thought)}])
