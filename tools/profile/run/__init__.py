"""Builds, checks and times one job."""
