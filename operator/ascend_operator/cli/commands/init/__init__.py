"""`aisctl init`: `recipes` holds the published deployments, and `command` chooses a layout."""
