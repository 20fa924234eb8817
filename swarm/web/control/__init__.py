"""What a front end gets from the coordinator and tells it: keys, adapters, usage and load."""
