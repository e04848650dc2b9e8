"""Runs the CUDA kernels, and the Python that calls them, on a machine with no GPU.

It shows that indices, layouts and barriers are right. It says nothing about speed, about races
between blocks or kernels, or about what nvcc makes of the source.
"""
