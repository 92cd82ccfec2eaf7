"""Measures gemmc beside its peers. Run `python -m bench --help` on a machine with a GPU."""
