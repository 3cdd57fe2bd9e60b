"""The state folder, the key file, checkpoints and model files."""
