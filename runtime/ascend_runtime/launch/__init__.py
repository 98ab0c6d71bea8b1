"""The first process of an engine pod. Standard library only, so that it starts at once."""
