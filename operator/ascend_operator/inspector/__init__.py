"""Reads a model's own files, wherever they are, into facts for admission."""
