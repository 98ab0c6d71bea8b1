"""What protects an engine pod: its service's key, and the redaction of its output.

This folder is also copied, under another name, into pods whose launcher predates it. So its
modules import only each other and the standard library.
"""
