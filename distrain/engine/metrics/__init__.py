"""Collects a worker's metrics: what the loss returns, torchmetrics objects, and reports for the hub."""
