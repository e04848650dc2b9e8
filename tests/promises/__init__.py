"""What a release's users may rely on in every later one."""
