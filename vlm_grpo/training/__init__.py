"""The trainer. The only room that imports trl, accelerate and deepspeed."""
