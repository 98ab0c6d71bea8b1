"""The work of each command, in a module or a folder of its own."""
