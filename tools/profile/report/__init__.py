"""The screen, the report files and the plot."""
