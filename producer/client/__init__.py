"""The Python clients. `wire/` is their traffic with Redis."""
