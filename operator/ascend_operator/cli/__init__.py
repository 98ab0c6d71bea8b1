"""`aisctl`. Each command imports what it needs, so that `validate` starts quickly."""
