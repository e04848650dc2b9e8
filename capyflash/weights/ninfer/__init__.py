"""Version 3 of NInfer's weight container."""
