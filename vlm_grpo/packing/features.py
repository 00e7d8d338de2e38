"""A frozen vision tower's features, computed once per prompt or reply and kept for every later pass."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from vlm_grpo.families import Family
from vlm_grpo.records import Span

MEMORY_BYTES = 2**30


def lacking_features(spans: Sequence[Span]) -> list[Span]:
    return [span for span in dict.fromkeys(spans) if span.vision and not span.cache]


@torch.no_grad()
def cache_features(model: Any, family: Family, spans: Sequence[Span]) -> None:
    """One call of the tower per span. The features wait on the host: a rollout can hold thousands of images."""
    for span in spans:
        span.cache["features"] = family.image_features(model, span).cpu()


class FeatureMemory:
    """Features by their pixels, for a picture that comes up again: in each validation, or in a later epoch.

    It keeps the first that it sees until it is full, since rows come round in turn and would push each other out.
    """

    def __init__(self) -> None:
        self.known: dict[bytes, torch.Tensor] = {}

    def cache_features(self, model: Any, family: Family, spans: Sequence[Span]) -> None:
        room = MEMORY_BYTES - sum(features.nbytes for features in self.known.values())
        for span in lacking_features(spans):
            if (key := _digest(span)) in self.known:
                span.cache["features"] = self.known[key]
                continue
            cache_features(model, family, [span])
            if (room := room - span.cache["features"].nbytes) >= 0:
                self.known[key] = span.cache["features"]


def _digest(span: Span) -> bytes:
    digest = hashlib.sha256()
    for name, values in span.vision.items():
        digest.update(f"{name} {values.shape}".encode())
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return digest.digest()
