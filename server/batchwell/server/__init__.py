"""Batchwell's server."""
