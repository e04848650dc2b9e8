"""The settings and messages that the scheduler and every rank share."""
