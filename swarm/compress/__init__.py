"""`swarm compress`: quantizes and prunes a model, a block at a time."""
