"""The Ray actors that host workers. No other package imports Ray."""
