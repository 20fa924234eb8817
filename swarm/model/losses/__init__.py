"""The losses of the training objectives. `base.py` has what a loss is given and what it returns."""
