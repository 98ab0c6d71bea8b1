"""Every patch of, or workaround for, upstream: one to a file.

Each says what it holds for, why it exists and what would remove it, and has a
test that fails once upstream no longer needs it. Importing one changes nothing.
"""
