"""`aisctl init`.

`families` holds what upstream runs each model with, `recipes` its published deployments, `sizing`
a layout from memory alone, and `command` chooses among them.
"""
