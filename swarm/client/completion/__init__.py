"""Whole completions from a swarm, for many requests at once: what the OpenAI routes run on."""
