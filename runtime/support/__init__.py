"""Files, settings, notices and caches, for the runtime and all above it."""
