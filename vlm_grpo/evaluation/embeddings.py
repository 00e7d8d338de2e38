"""Where a model places each row, by its words and by its pictures."""

import numpy as np
import torch
from torch.nn.functional import normalize

from vlm_grpo.evaluation.policy import Policy
from vlm_grpo.records import Prompt


@torch.no_grad()
def prompt_states(policy: Policy, prompt: Prompt) -> torch.Tensor:
    """[2, width]: the mean last hidden state of the text tokens, and of the image tokens (NaN if there are none)."""
    model, family = policy.model, policy.family
    inputs = family.collate([prompt], [[]], device=model.device)
    del inputs["labels"]
    states = model.base_model(**inputs, use_cache=False).last_hidden_state[0].float().cpu()  # [P, width]
    is_image = torch.tensor([token in family.banned_ids for token in prompt.ids])
    return torch.stack([states[~is_image].mean(0), states[is_image].mean(0)])


def embeddings(states: torch.Tensor) -> np.ndarray:
    """[rows, 2, width] to [rows, 2 × width]. Words and pictures weigh the same, however many tokens each has."""
    # Centring takes out what all rows share, such as the instructions.
    centred = (states - states.nanmean(0)).nan_to_num(0.0)
    scale = states.nan_to_num(0.0).norm(dim=2).max()
    return normalize(centred, dim=2, eps=1e-3 * float(scale)).flatten(1).numpy()  # eps: rounding is not a direction
