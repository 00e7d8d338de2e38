"""The shared-prompt pass: a prompt is computed once for all of its completions. Tensors in, tensors out."""
