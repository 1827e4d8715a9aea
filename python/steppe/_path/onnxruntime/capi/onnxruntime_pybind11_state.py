"""Steppe in place of ONNX Runtime's extension module."""

from steppe import _stand_in

globals().update(_stand_in.internal_names())
__getattr__ = _stand_in.missing_name
