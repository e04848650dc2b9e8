"""Models on the Hugging Face hub: which files they need, their download, and their headers."""
