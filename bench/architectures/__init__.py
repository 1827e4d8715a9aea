"""Architectures as the common exporters write them, with seeded weights."""
