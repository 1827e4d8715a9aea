"""What each race runs unless its options say otherwise."""

from dataclasses import dataclass, field

from bench.harness import PERIOD, PORTABLE

BOTH = "tf32", "fp16"


@dataclass(frozen=True)
class Suite:
    about: str
    models: str  # A key of `models.SETS`, or empty for a folder of the user's.
    engines: tuple[str, ...] = ("ort", "steppe")
    precisions: tuple[str, ...] = ("tf32",)
    targets: tuple[str, ...] = ()  # By default, every model.
    together: int = 24
    milliseconds: float = PERIOD
    device: str = "cuda"
    series: bool = False  # Times a series of input shapes in place of the cases.
    environment: dict[str, str] = field(default_factory=dict)


SUITES = {
    "heavy": Suite("Twelve float16 models at production sizes", "heavy", ("ort", "steppe", "torch"), together=16),
    "unseen": Suite("Seven more large transformers, five of them held out from tuning", "unseen", ("steppe", "torch")),
    "slow": Suite("Patterns on which some engine is slow", "slow"),
    "workloads": Suite("ResNets, U-Nets, OCR, BERT and detectors", "workloads", ("ort", "steppe", "torch"), BOTH),
    "series": Suite(
        "A new input shape at each call", "workloads", precisions=BOTH, targets=("ocr_rec", "faster_rcnn"), series=True
    ),
    "architectures": Suite("Twenty-six architectures from four exporters", "architectures"),
    "public": Suite("Other people's exported files, which are downloaded", "public"),
    "portable": Suite(
        "The workloads on the kernels of chips other than Hopper",
        "workloads",
        precisions=(*BOTH, "fp32"),
        environment=PORTABLE,
    ),
    "portable_heavy": Suite("The heavy models on those kernels", "heavy", together=16, environment=PORTABLE),
    "cpu": Suite(
        "The CPU back end beside ONNX Runtime's CPU provider",
        "workloads",
        precisions=("fp32",),
        targets=("resnet50/b1",),
        device="cpu",
        milliseconds=1000,
    ),
    "heavy_toy": Suite("The heavy models at toy sizes, to try their export with no GPU", "heavy_toy", device="cpu"),
    "unseen_toy": Suite("The unseen models at toy sizes, likewise", "unseen_toy", device="cpu"),
    "race": Suite("Any folder of models in the model zoo's layout", ""),
}
