"""The Ascend inference operator. It imports neither torch nor vLLM."""
