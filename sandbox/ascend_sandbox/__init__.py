"""A Kubernetes cluster with emulated Ascend NPUs, on one Linux machine."""
