"""The CPU or GPU that a rank runs on, and the CUDA extension."""
