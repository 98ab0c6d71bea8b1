"""`aisctl bench`: `pod` runs vLLM's benchmark, `results` shows it, `command` joins the two.

`trace` reads a trace, and `replay` gives it to the pod.
"""
