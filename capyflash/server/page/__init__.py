"""The chat page: its files in `static/`, and the routes that only it calls."""
