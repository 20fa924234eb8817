"""The control plane of one run: it feeds the scheduler events and carries out its decisions."""
