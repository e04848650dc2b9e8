"""Prefix reuse: snapshots of sequences on the GPU, in host memory and on disk."""
