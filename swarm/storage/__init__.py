"""Model files, checkpoints and exports, through fsspec."""
