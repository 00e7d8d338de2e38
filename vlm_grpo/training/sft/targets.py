"""A row's answer, in the form that its prompt asks for."""

from dataclasses import replace

from vlm_grpo.errors import DataError
from vlm_grpo.markers import ANSWER, END_THINK, THINK, instructions, text_of, with_think_tags
from vlm_grpo.records import Example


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
