"""The command-line flags: their table, their parser, and those of `ninfer` that are retired."""
