"""Logs, metrics and crash dumps."""
