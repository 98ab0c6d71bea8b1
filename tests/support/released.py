"""The commits that count as released, with the version that each called itself."""

RELEASED = {"68d3dd1": "0.1.0", "85f838e": "0.1.0"}
