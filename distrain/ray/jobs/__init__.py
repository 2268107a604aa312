"""Sends a run to a cluster through Ray's Jobs API. The sending side starts no Ray, and does not import torch."""
