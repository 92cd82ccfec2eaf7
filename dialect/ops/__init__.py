"""The dialect's ops, each with its own checks. Every module here is loaded with the dialect."""
