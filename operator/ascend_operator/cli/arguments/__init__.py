"""Each command's arguments, apart from its work, so that one command does not import all."""
