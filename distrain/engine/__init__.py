"""The training loop. It knows torch and the hub's messages, and nothing of Ray."""
