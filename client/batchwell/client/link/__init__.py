"""Reaching a server: threads, channels, calls, mappings and failover. Nothing here imports torch."""
