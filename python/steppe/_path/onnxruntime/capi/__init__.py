"""Programs import the exceptions, and sometimes the classes, from the modules where ONNX Runtime defines them."""

import importlib
import sys

from steppe import _stand_in

globals().update(_stand_in.internal_names())
__getattr__ = _stand_in.missing_name

# One module serves under all three names.
onnxruntime_pybind11_state = importlib.import_module(".onnxruntime_pybind11_state", __name__)
for _alias in ("_pybind_state", "onnxruntime_inference_collection"):
    globals()[_alias] = sys.modules[f"{__name__}.{_alias}"] = onnxruntime_pybind11_state
