"""`aisctl bench`: `measuring` runs vLLM's benchmark in a `pod`, and `command` shows the `results`.

`trace` reads a trace, and `replay` gives it to the pod. `targets` says how many users fit.
"""
