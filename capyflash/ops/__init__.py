"""One function per operation: its contract, a plain torch version and the CUDA one."""
