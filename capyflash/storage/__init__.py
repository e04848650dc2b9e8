"""Where a rank keeps pages and states: on the device, in host memory and in files."""
