"""`gemmc.compile`, and the child processes in which compiles run."""
