"""Both sides of the training protocol, as plain synchronous code with no tensors, network or clock."""
