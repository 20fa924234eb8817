"""Generating text on a training worker, with the weights that it trains."""
