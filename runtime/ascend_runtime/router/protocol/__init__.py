"""vLLM's API as data: requests, answers, usage and forms."""
