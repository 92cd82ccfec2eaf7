"""The grid, warp roles, control flow, and the tables that a launch reads."""
