"""The algorithm, and nothing else. Start at `step.py`.

Shapes are those of `records.py`, and also: N is the trained tokens of a micro-batch, and R its completions.
"""
