"""Operations on tensors, each with a plain PyTorch version and tuned ones that a parity test holds equal to it."""
