"""A pipeline stage on one rank of a device group."""
