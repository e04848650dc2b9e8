"""The maths of the supported architectures."""
