"""The responses that are kept in Redis: those that are stored, and those in the background."""
