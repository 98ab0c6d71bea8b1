"""A node that runs each pod as processes, in place of kubelet and a container runtime."""
