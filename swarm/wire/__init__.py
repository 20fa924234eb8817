"""Generated stubs, tensor frames, channels and the token check."""
