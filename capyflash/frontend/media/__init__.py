"""Images and video: from where a request says they are, to pixels and pad tokens."""
