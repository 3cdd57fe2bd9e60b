"""Interfaces, mDNS, TLS and the channels between nodes."""
