"""A reply that may hold thinking and tool calls: how models write one, and how we read it."""
