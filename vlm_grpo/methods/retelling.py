"""The student's prompts and tool replies for a teacher, which may cut images into other tokens."""

from dataclasses import replace

import torch

from vlm_grpo.errors import ConfigError
from vlm_grpo.families import Family
from vlm_grpo.grpo.batches import Trajectories, Trajectory
from vlm_grpo.records import Example, Prompt, Span


def adopt_prompts(student: Family, teacher: Family, name: str) -> None:
    """Refuse a teacher that would misread the student's tokens, and give it the student's chat template."""
    known = teacher.tokenizer.get_vocab()
    if other := sorted((n, token) for token, n in student.tokenizer.get_vocab().items() if known.get(token) != n):
        number, token = other[0]
        raise ConfigError(
            f"The teacher {name} has another tokenizer: {len(other):,} of the student's ids mean something else to it, "
            f"such as {number}, which is {token!r} to the student. Choose a teacher of the student's family."
        )
    if student.banned_ids[:1] == teacher.banned_ids[:1]:  # the image placeholder
        teacher.template = student.template  # another might open or close the reasoning before the same completion
    elif student.template.with_tools:
        raise ConfigError(f"The teacher {name} marks images in another way. With tools, choose one of the same family.")


def retold(rows: Trajectories, student: Family, teacher: Family) -> Trajectories:
    """A group with the same written tokens."""
    prompt, own = _prompt(rows[0].prompt, student, teacher), []
    for row in rows:
        turns = [replace(t, reply=t.reply and _reply(t.reply, prompt.example, teacher)) for t in row.completion.turns]
        completion = replace(row.completion, turns=turns)
        own.append(Trajectory(prompt, completion, completion.loss_mask))
    return own


def _prompt(prompt: Prompt, student: Family, teacher: Family) -> Prompt:
    if not prompt.vision:  # a `rollout_func` may have tokenised it
        axes = len(teacher.filler(with_image=False).positions)
        return replace(prompt, positions=torch.arange(len(prompt.ids)).expand(axes, -1), cache={})
    if prompt.observed:  # the row alone does not give it
        if prompt.clips:
            raise ConfigError("A teacher cannot read a video with what `reset` returns. Put that text in the rows.")
        return replace(prompt, **vars(teacher.encode_reply(prompt.example, prompt.text, prompt.images)))
    whole = teacher.encode(prompt.example)
    if not student.template.with_tools:
        return whole
    # Where a group's episodes open in different ways, its prompt is only what they share.
    return whole.shortened(len(student.encode(prompt.example).ids) - len(prompt.ids))


def _reply(reply: Span, example: Example, teacher: Family) -> Span:
    if not reply.media:
        return Span(reply.ids)
    return teacher.encode_reply(example, teacher.tokenizer.decode(reply.engine_ids), reply.images)
