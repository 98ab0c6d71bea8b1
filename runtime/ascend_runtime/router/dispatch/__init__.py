"""Take a request through the engines, try again when they fail, and write the response."""
