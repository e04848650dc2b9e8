"""Rank processes and what each one runs."""
