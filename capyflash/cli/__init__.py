"""The commands, their options and the report."""
