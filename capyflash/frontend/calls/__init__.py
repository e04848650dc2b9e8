"""Tool calls out of the text of a reply."""
