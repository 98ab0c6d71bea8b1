"""A real Kubernetes control plane, with nodes that run pods as processes."""
