"""`vlm-grpo demo`: a small model learns to count the shapes in drawn pictures. The manual is docs/tutorial.md."""
