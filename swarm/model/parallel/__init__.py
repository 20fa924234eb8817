"""One rank's share of a model on a device group: who holds what, and the collectives between the ranks."""
