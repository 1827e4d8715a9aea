"""Decoders, a token at a time."""
