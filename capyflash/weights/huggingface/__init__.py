"""Hugging Face model folders, local or from the hub."""
