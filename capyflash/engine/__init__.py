"""Scheduling and draft policy, on plain integers."""
