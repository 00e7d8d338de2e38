"""The flags of `train` and `sft`, and their checks. Only `grpo.py` and `machine.py` import torch."""
