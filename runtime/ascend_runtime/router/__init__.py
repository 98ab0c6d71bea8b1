"""The OpenAI-compatible front of a service: prefill, then decode, then relay."""
