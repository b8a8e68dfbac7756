"""Speculative decoding: draft tokens are proposed from n-grams, and one step checks them all."""
