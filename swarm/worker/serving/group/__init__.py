"""A span on a device group. The leader decides and owns the page tables, and every rank computes with its slices."""
