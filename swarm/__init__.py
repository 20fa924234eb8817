"""Train language models on cheap, mixed, unreliable GPUs. Failures never change the result."""
