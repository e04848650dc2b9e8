"""Chat requests into tokens, and tokens into text."""
