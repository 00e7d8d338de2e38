"""Which prompts come next. No torch, and no communication: every rank makes the same calls on its own copy."""
