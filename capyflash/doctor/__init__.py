"""Checks that this machine can run the engine, and says what to fix."""
