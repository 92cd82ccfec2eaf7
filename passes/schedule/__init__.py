"""The passes that cut a problem into launches, and give its tiles to CTAs."""
