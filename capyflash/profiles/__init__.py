"""`--profile`: a set of flags under a name, in a file, or worked out for this machine."""
