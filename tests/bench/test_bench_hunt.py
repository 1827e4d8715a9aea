"""The hunt's verdicts, and how it deals with a worker that dies. Only the last three tests need PyTorch."""

import os
import signal
import time

import pytest

from bench import heavy, unseen
from bench.__main__ import main
from bench.hunt import command
from bench.hunt.verdict import verdict
from bench.record import Results

NAN = float("nan")


@pytest.mark.parametrize(
    ("steppe", "ort", "expected"),
    [
        ({"off": 0.009}, {}, "fine"),
        ({"off": 0.011}, {}, "WRONG"),
        ({"off": 0.05}, {"off": 0.02}, "fine"),
        ({"off": 0.07}, {"off": 0.02}, "WRONG"),
        ({"off": 1e9}, {"off": 1e9}, "WRONG"),
        ({"off": NAN}, {"off": NAN}, "WRONG"),
        ({"off": 0, "device": 1.25}, {"device": 1.0}, "fine"),
        ({"off": 0, "device": 1.27}, {"device": 1.0}, "CLIFF"),
        ({"off": 0, "error": "timed out"}, {}, "FAILED"),
        ({"skipped": "no export"}, {}, "skipped"),
    ],
)
def test_verdicts(steppe, ort, expected):
    assert verdict({"steppe": steppe, "ort": ort}) == expected


class ScriptedTrial:
    """Stands in for a trial. The seed says what goes wrong."""

    def __init__(self, seed, device, folder):
        self.seed, self.mark = seed, folder.with_suffix(".timed")

    def describe(self):
        return {"program": f"program {self.seed}"}

    def export(self, with_input, with_output):
        if self.seed == 1:
            raise ValueError("no export")

    def check_steppe(self):
        if self.seed == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600 if self.seed == 3 else 0)
        return {"off": NAN if self.seed == 4 else 0.0}

    def check_layers(self):
        return {"layers": [0.0, 0.0], "apart": 0.0}

    def load(self, engine):
        if (self.seed, engine) == (7, "ort"):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"off": 0.0}

    def time(self, engine):
        if (self.seed, engine) == (6, "steppe"):
            os.kill(os.getpid(), signal.SIGKILL)
        is_slow = engine == "steppe" and (self.seed == 10 or (self.seed == 9 and not self.mark.exists()))
        self.mark.touch()
        return {"device": 3.0 if is_slow else 1.0}

    def is_sound(self):
        return True


def hunt(folder, arguments):
    status = main(["hunt", "--device", "cpu", "--jobs", "1", "--out", str(folder), *arguments.split()])
    (path,) = folder.glob("hunt*.json")
    return status, [verdict(row) for row in Results.read(path).rows.values()]


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(command, "TRIAL", f"{__name__}:ScriptedTrial")


def test_a_crash_or_a_hang_of_steppes_fails_one_seed(scripted, tmp_path):
    assert hunt(tmp_path, "0-5 --check --timeout 2") == (1, ["fine", "skipped", "FAILED", "FAILED", "WRONG", "fine"])


def test_only_a_wrong_program_is_checked_by_layer_and_it_stays_wrong(scripted, tmp_path):
    assert hunt(tmp_path, "4-5 --check") == (1, ["WRONG", "fine"])
    rows = Results.read(tmp_path / "hunt_check_cpu.json").rows.values()
    assert [row["steppe"].get("layers") for row in rows] == [[0, 0], None]


def test_a_crash_while_timing_is_its_own_engines(scripted, tmp_path):
    assert hunt(tmp_path, "6-8") == (1, ["FAILED", "fine", "fine"])


def test_a_cliff_must_show_again_alone(scripted, tmp_path):
    status, verdicts = hunt(tmp_path, "9-10 --jobs 2")
    assert (status, sorted(verdicts)) == (1, ["CLIFF", "fine"])


def test_a_hunt_that_checked_nothing_fails(scripted, tmp_path):
    assert hunt(tmp_path, "1 --check") == (1, ["skipped"])


def test_the_budget_stops_the_hunt_and_names_the_seeds_left(scripted, tmp_path, capsys):
    assert hunt(tmp_path, "3 10-12 20 --check --budget 1 --timeout 2") == (1, ["FAILED"])
    assert "The budget ran out before seeds 10-12 20\n" in capsys.readouterr().out


def test_a_seed_keeps_its_program_and_steppe_gets_it_right(tmp_path):
    pytest.importorskip("torch")
    assert hunt(tmp_path, "2-3 --check") == (0, ["fine", "fine"])
    assert [row["torch"]["program"] for row in Results.read(tmp_path / "hunt_check_cpu.json").rows.values()] == [
        "float32[2, 64, 256] top64_2 top10_1 mlp250+",
        "float32[1, 320, 14, 14] normalize3+ glu normalize1 dilated>100 pixel_shuffle",
    ]


def test_an_error_is_charged_to_its_own_layer_alone():
    torch = pytest.importorskip("torch")
    from bench.hunt.layers import EveryLayer
    from bench.hunt.programs import Program

    program = Program(3, "cpu").eval()
    results, x = [], program.example
    for index in range(len(program.steps)):
        x = program.step(index, x) + (index == 1)
        results.append(x)
    expected = EveryLayer(program).expected(program.example, results)
    assert list(map(torch.equal, results, expected)) == [True, False, True, True, True]


def test_the_heavy_models_names_are_those_of_their_makers():
    pytest.importorskip("torch")
    from bench.heavy.models import MODELS
    from bench.unseen.models import MODELS as UNSEEN_MODELS

    assert list(MODELS) == heavy.NAMES
    assert list(UNSEEN_MODELS) == unseen.NAMES
