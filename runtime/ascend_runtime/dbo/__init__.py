"""Dual-batch overlap: the FFN computes one half of a step while attention computes the other."""
