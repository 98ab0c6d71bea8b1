"""Everything the sandbox downloads or builds, kept in one cache folder."""
