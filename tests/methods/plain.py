"""The slow twin of both methods: one completion at a time through the whole model, with all logits."""

import torch

from tests import tiny
from vlm_grpo.packing.logps import padded_rows


def log_probs(model, family, prompt, completion, temperature=0.7):
    """[written tokens, vocabulary], and those tokens."""
    inputs = padded_rows(family, [(prompt, completion)])
    labels = inputs.pop("labels")[0, 1:]
    return (model(**inputs).logits[0, :-1][labels >= 0] / temperature).log_softmax(-1), labels[labels >= 0]


def picked(all_logps, tokens):
    return all_logps.gather(1, tokens[:, None])[:, 0]


def gradient(trainer, groups, token_losses):
    """Of the mean over all tokens of `token_losses(model, group, number)`, at the trainer's present weights."""
    model = tiny.load(trainer.model.config.name_or_path)
    model.load_state_dict(trainer.model.state_dict())
    model.config.get_text_config().pad_token_id = trainer.model.config.get_text_config().pad_token_id  # TRL sets it
    losses = [token_losses(model, group, number) for group in groups for number in range(len(group.completions))]
    torch.cat(losses).mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
