"""Reverse mode on a traced function. It makes two more traced functions, and knows no framework."""
