"""Checkpoints on disk, read one slice at a time."""
