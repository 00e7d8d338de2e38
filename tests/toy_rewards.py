"""Rewards that vary within a group even for a random model."""


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]
