"""Training on a device group. The protocol sees whole tensors, and each rank stores and computes its share."""
