"""Anthropic's Messages API, translated to a job and back. Nothing here does any I/O."""
