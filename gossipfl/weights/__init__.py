"""Layout, codec, mixing and guards. NumPy only."""
