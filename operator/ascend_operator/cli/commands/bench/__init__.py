"""`aisctl bench`: `pod` runs vLLM's benchmark, `results` shows it, `command` joins the two."""
