"""A tenant's limits: reserved when a request is admitted, and settled from its usage."""
