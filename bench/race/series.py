"""Times a series of input shapes, each different from the one before, from NumPy to NumPy."""

import statistics
from functools import partial
from typing import Any

import numpy as np

from bench import agree, zoo
from bench.harness import once, open_session, wait_until_idle
from bench.race.engine import Job
from bench.record import Entry

SERIES: dict[str, list[tuple[int, ...]]] = {
    "ocr_rec": [(batch, 3, 48, width) for batch in (1, 2, 4, 8) for width in (90, 168, 328, 472)],
    "faster_rcnn": [(3, 600, width) for width in (420, 500, 560, 680, 740, 860, 930, 990)],
}
ORT_SETTING = {"cudnn_conv_algo_search": "DEFAULT"}  # When shapes change, HEURISTIC is 2-3x slower still.
CHECKED_SHAPE = 5


def resized(sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cuts or repeats each axis."""
    return sample[np.ix_(*(np.arange(wanted) % held for wanted, held in zip(shape, sample.shape, strict=True)))]


def open_engine(job: Job) -> tuple[Any, str]:
    """A session, and its engine's version."""
    if job.engine == "steppe":
        import steppe

        return open_session(job.folder, job.device, job.precision), steppe.__version__
    import onnxruntime

    from bench.race.ort_engine import model_file, open_on_gpu

    return open_on_gpu(model_file(job), job.precision, ORT_SETTING), onnxruntime.__version__


class Series:
    """One call on the largest case comes first, so start-up is left out and every shape of the series is new."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.session, self.version = open_engine(job)
        largest = max(zoo.cases(job.folder), key=lambda case: (case / "input_0.pb").stat().st_size)
        ((name, sample),) = zoo.inputs(largest).items()
        self.session.run(None, {name: sample})
        self.feeds = [{name: resized(sample, shape)} for shape in SERIES[job.folder.name]]
        if job.engine == "steppe":
            self.expected = zoo.reference_session(job.folder / "model.onnx").run(None, self.feeds[CHECKED_SHAPE])

    def measure(self, case: str) -> Entry:
        """The mean milliseconds of a call at first sight of each shape, and in a later round."""
        rounds = 5 if self.job.engine == "steppe" else 2  # Steppe builds its CUDA graphs in the rounds between.
        calls = [partial(self.session.run, None, feed) for feed in self.feeds]
        means = [statistics.mean(map(once, calls)) for _ in range(rounds)]
        entry: Entry = {"new": means[0], "again": means[-1], "version": self.version}
        if self.job.engine == "steppe":
            got = calls[CHECKED_SHAPE]()
            entry["off"] = agree.distance(self.job.folder.name, self.job.precision, got, self.expected)
        wait_until_idle()
        return entry
