"""Errors that name a cause and a remedy. The command line prints them as one message, with no traceback."""

from typing import Self


class VLMGRPOError(Exception):
    """Base of every error that this package raises on purpose."""

    on_every_rank = False  # all ranks are known to raise it, so they can still act together

    def everywhere(self) -> Self:
        self.on_every_rank = True
        return self


class ConfigError(VLMGRPOError, ValueError):
    """A flag, or a combination of flags, cannot work."""


class DataError(VLMGRPOError, ValueError):
    """A data file, a row or an image cannot be used."""


class RewardError(VLMGRPOError):
    """A user's reward function raised, or returned something other than one number per completion."""


class EngineError(VLMGRPOError):
    """The rollout engine failed, or does not hold the weights or the prompt that it should."""


class CheckpointError(VLMGRPOError):
    """A checkpoint cannot be written or resumed."""


class Stopped(VLMGRPOError):
    """A reward or a validation was cut short, because a signal asked the run to stop."""


class TrainingError(VLMGRPOError):
    """The run cannot go on: a rank failed, or further updates would do harm."""


def check_version(version: object, newest: int, place: object, error: type[VLMGRPOError] = DataError) -> None:
    """Refuse stored data that has no version, or one that is newer than this release reads."""
    if not isinstance(version, int):
        raise error(f"{place} has no format version, so vlm-grpo did not write it. Give a run's output folder.")
    if version > newest:
        raise error(f"{place} has format version {version}, and this release reads up to {newest}. Upgrade vlm-grpo.")
