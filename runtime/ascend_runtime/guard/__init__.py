"""What protects an engine pod: its key, its output's redaction, and whose KV cache it takes.

This folder is also copied, under another name, into pods whose launcher predates it. So its
modules import only each other and the standard library.
"""
