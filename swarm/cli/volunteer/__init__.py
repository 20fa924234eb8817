"""The parts of `swarm join`: a small supervisor, and a worker process for each device, which ends at a pause."""
