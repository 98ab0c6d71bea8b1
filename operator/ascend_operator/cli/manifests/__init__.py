"""Reading and writing manifests and Helm values."""
