"""What the passes share: their base class, rewriting helpers and queries on a kernel."""
