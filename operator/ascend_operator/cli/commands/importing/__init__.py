"""`aisctl import`: `shell` reads a script, `launch` reads one command, `command` joins them."""
