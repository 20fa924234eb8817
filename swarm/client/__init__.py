"""The SDK: a `transformers` model whose blocks run on a swarm."""
