"""The only layer that changes a cluster."""
