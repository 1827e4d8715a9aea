"""Steppe on a Ray cluster, with a replica of the model on each GPU: `predict` for Ray Data, `service` for Ray Serve."""

from ._data import predict
from ._serve import service

__all__ = ["predict", "service"]
