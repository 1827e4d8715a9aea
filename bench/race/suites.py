"""What each race runs unless its options say otherwise."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Suite:
    about: str
    models: str  # A key of `models.SETS`, or empty for a folder of the user's.
    engines: tuple[str, ...] = ("ort", "steppe")
    precisions: tuple[str, ...] = ("tf32",)
    targets: tuple[str, ...] = ()  # By default, every model.
    together: int = 24
    device: str = "cuda"
    series: bool = False  # Times a series of input shapes in place of the cases.
    environment: dict[str, str] = field(default_factory=dict)


SUITES = {
    "heavy": Suite("Twelve float16 models at production sizes", "heavy", ("ort", "steppe", "torch"), together=16),
    "heavy_toy": Suite("The heavy models at toy sizes, to try their export with no GPU", "heavy_toy", device="cpu"),
    "slow": Suite("Patterns on which some engine is slow", "slow"),
    "race": Suite("Any folder of models in the model zoo's layout", ""),
}
