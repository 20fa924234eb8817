"""A Hugging Face decoder, cut into stages."""
