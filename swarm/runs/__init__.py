"""Where a training run is put together, for the command and for `swarm.train`."""
