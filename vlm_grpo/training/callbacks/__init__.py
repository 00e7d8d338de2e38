"""Trainer callbacks that the trainer adds to every run."""
