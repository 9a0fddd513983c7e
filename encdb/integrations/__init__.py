"""Adapters for other frameworks. Each needs its own extra."""
