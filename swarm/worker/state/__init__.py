"""What a training worker keeps for each parameter, wherever it lies."""
