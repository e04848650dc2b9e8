"""An inference engine for Qwen3.5-family models on one or two consumer GPUs."""
