"""What fits on which cards, worked out before any weight is read."""
