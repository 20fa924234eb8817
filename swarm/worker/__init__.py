"""A process with one device, which runs what it is told."""
