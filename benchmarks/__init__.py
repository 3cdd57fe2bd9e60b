"""Benchmarks. Each is one command, run from the repository root: `python -m benchmarks.NAME`."""
