"""Whether a spec can work: rules by topic, from a spec and facts to findings."""
