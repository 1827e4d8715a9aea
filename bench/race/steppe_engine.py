"""Steppe in a race."""

import os
import time
from unittest import mock

import steppe
from bench import zoo
from bench.harness import open_session
from bench.race.engine import Binding, Engine, Job
from bench.record import Entry


class Steppe(Engine):
    """Its distance is the worst of the first run, a replay and, if that is timed, a run with copies."""

    def __init__(self, job: Job) -> None:
        super().__init__(job, steppe)
        self.session = open_session(job.folder, job.device, job.precision)
        self.first_distances = {}
        for case in job.cases:
            binding = self.bind(self.session, case, "")
            self.add_with_copies(self.session, case)
            if (job.folder / case / "output_0.pb").exists():
                self.first_distances[case] = self.distance(case, binding.outputs())

    def measure(self, case: str) -> Entry:
        entry = super().measure(case)
        if "off" in entry:
            entry["off"] = max(entry["off"], self.first_distances[case])
            if self.job.copies:
                entry["off"] = max(entry["off"], self.distance(case, self.session.run(None, self.feeds[case])))
        if self.job.traces:
            trace = self.job.traces / f"{self.job.folder.name}.{self.job.precision}.tsv"
            with mock.patch.dict(os.environ, STEPPE_TRACE=str(trace)):
                self.run_in_new_session(self.feeds[case])
        return entry

    def run_in_new_session(self, feed: zoo.Feed) -> None:
        session = open_session(self.job.folder, self.job.device, self.job.precision)
        binding = Binding(steppe, session, feed, self.job.device)
        for _ in range(5):
            binding.run()
            time.sleep(0.005)  # The CUDA graph is built in the background.
