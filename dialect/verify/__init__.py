"""The rules that span several ops."""
