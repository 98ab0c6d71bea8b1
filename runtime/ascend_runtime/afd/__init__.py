"""Attention and FFN on separate devices: a decode rank sends each layer's rows to an FFN rank."""
