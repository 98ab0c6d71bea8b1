"""`aisctl import`.

`shell` and `workloads` find the `vllm serve` commands of a file, `launch` turns each into fields,
and `command` joins those into one manifest.
"""
