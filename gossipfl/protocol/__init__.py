"""How a fleet behaves. Decisions only: no I/O, and the time and randomness are handed in."""
