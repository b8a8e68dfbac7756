"""Bounds on a job that the engine goes by. They stand apart, as it has no pydantic."""

MAX_ALTERNATIVES = 100
MAX_IMAGE_PIXELS = 50_000_000  # Just over a phone's 48 megapixels.
MAX_ADAPTER_NAME = 255  # Characters.
