"""What runs in a service's pods: the launcher, the router and the vLLM plugin."""
