"""The one exception type that a user's input can cause."""


class Error(Exception):
    """Says where the problem is, what was found and what is allowed."""
