"""Steppe under ONNX Runtime's name. `python -m steppe.as_onnxruntime` puts this package first on the path."""

import importlib

from steppe import _stand_in, _stand_in_package

globals().update(_stand_in.public_names())
__getattr__ = _stand_in.missing_name

# Once imported, `capi` stays ours when an installed ONNX Runtime's folder joins the package.
importlib.import_module(".capi", __name__)
_stand_in_package.complete(__path__)
