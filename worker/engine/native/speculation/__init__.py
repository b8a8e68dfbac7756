"""Drafts: guesses at the tokens to come, which one step can check together."""
