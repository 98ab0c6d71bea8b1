"""Every change that the operator makes to a cluster."""
