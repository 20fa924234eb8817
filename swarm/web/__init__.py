"""What a swarm shows over HTTP and to trackers."""
