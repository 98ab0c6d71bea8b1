"""Linux namespaces, with no root and no container runtime. Standard library only."""
