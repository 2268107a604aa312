"""Connects to a Ray cluster, or starts an embedded one, and checks its hosts and resources."""
