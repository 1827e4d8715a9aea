"""ONNX Runtime in a race, from the official onnxruntime-gpu wheel, with the best of several settings."""

from pathlib import Path

import onnx
import onnxruntime

from bench import zoo
from bench.race.engine import Engine, Job
from bench.record import Entry, write_whole
from bench.worker import describe

SETTINGS = {
    "nchw": {"cudnn_conv_algo_search": "HEURISTIC"},
    "nhwc": {"cudnn_conv_algo_search": "HEURISTIC", "prefer_nhwc": "1"},
    "fused": {"cudnn_conv_algo_search": "HEURISTIC", "prefer_nhwc": "1", "fuse_conv_bias": "1"},
}
# Capturing these in a CUDA graph fails, or replays garbage.
UNCAPTURABLE_OPERATORS = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
UNCAPTURABLE_MODELS = {"t5_small"}  # Its replay faults on the GPU.


def model_file(job: Job) -> Path:
    """For fp16, a file from ONNX Runtime's own converter."""
    if job.precision != "fp16":
        return job.folder / "model.onnx"
    if not (path := job.folder / "model_fp16.onnx").exists():
        from onnxruntime.transformers.float16 import convert_float_to_float16

        converted = convert_float_to_float16(onnx.load(job.folder / "model.onnx"), keep_io_types=True)
        write_whole(path, converted.SerializeToString())
    return path


def open_on_gpu(
    path: Path, precision: str, settings: dict[str, str], extents: dict[str, int] | None = None
) -> onnxruntime.InferenceSession:
    """`extents` fixes symbolic dimensions, which lets ONNX Runtime fold the arithmetic on shapes."""
    onnxruntime.preload_dlls()
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for symbol, extent in (extents or {}).items():
        options.add_free_dimension_override_by_name(symbol, extent)
    settings = settings | {"use_tf32": str(int(precision != "fp32")), "arena_extend_strategy": "kSameAsRequested"}
    session = onnxruntime.InferenceSession(path, options, [("CUDAExecutionProvider", settings)])
    session.disable_fallback()
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("the CUDA provider did not load; is the onnxruntime package onnxruntime-gpu?")
    return session


class Ort(Engine):
    """A setting that fails is left out. A case fails if every setting does."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, onnxruntime)
        self.path, self.last_error = model_file(job), ""
        graph = onnx.load(self.path, load_external_data=False).graph
        operators = {node.op_type for node in graph.node}
        self.symbols = {value.name: [d.dim_param for d in value.type.tensor_type.shape.dim] for value in graph.input}
        self.fixed_outputs = not operators & UNCAPTURABLE_OPERATORS
        del graph
        if job.device == "cpu":
            self.add_direct(onnxruntime.InferenceSession(self.path, providers=["CPUExecutionProvider"]), "")
            return
        for setting in job.ort_settings if operators & {"Conv", "ConvTranspose"} else job.ort_settings[:1]:
            self.try_setting(setting)

    def try_setting(self, setting: str) -> None:
        captured = False
        if self.fixed_outputs and self.job.folder.name not in UNCAPTURABLE_MODELS:
            try:
                self.add_captured(setting)
                captured = True
            except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
                self.last_error = describe(error)
        if self.job.copies or not captured:
            try:
                self.add_direct(open_on_gpu(self.path, self.job.precision, SETTINGS[setting]), setting)
            except Exception as error:
                self.last_error = describe(error)

    def add_captured(self, setting: str) -> None:
        """A CUDA graph serves one shape, so each case gets a session."""
        settings = SETTINGS[setting] | {"enable_cuda_graph": "1"}
        for case, feed in self.feeds.items():
            session = open_on_gpu(self.path, self.job.precision, settings, self.extents(feed))
            self.bind(session, case, f"{setting}, CUDA graph")

    def add_direct(self, session: onnxruntime.InferenceSession, setting: str) -> None:
        for case in self.job.cases:
            self.bind(session, case, setting, self.fixed_outputs)
            self.add_with_copies(session, case)

    def extents(self, feed: zoo.Feed) -> dict[str, int]:
        pairs = (pair for name, array in feed.items() for pair in zip(self.symbols[name], array.shape, strict=False))
        return {symbol: extent for symbol, extent in pairs if symbol}

    def measure(self, case: str) -> Entry:
        return super().measure(case) if self.bindings[case] else {"error": self.last_error}
