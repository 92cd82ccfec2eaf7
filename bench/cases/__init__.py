"""The kinds of work that the suites are made of."""
