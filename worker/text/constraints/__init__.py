"""Schemas, patterns and required calls, as masks over the next token."""
