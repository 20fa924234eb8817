"""A device group: one worker, backed by a process for each of its devices."""
