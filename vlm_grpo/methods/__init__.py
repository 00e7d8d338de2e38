"""Methods that need a second pass as well as a loss. Each is a `Method` of `grpo/learner.py`."""
