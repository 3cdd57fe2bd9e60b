"""Accuracy on skewed data against FedAvg, in virtual time."""
