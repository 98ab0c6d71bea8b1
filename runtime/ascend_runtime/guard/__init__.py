"""What protects an engine pod: its key, its output's redaction, and its use of a KV pool.

This folder is also copied, under another name, into pods whose launcher predates it. So its
modules import only each other and the standard library.
"""
