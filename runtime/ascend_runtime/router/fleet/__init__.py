"""The ranks that take requests, and the choice among them."""
