"""A worker's role in a served model."""
