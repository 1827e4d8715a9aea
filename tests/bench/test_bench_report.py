"""The recorded results, and the tables, chart and headlines that are generated from them."""

import shutil
from xml.etree import ElementTree

import pytest

from bench.__main__ import main
from bench.record import ROOT, Results
from bench.report import chart, documents, hunts, measures, provenance, races, text
from bench.workloads import GFLOP, recipes


def results_of(suite, rows, name="first", card="NVIDIA H200", commit="abc1234"):
    rows = {label: {engine: entry | {"run": name} for engine, entry in row.items()} for label, row in rows.items()}
    return Results(suite, {name: {"card": card, "commit": commit, "versions": {"ort": "1.32"}}}, rows)


@pytest.fixture
def race():
    rows = {
        "resnet50/b32 fp16": {
            "ort": {"host": 4.0, "device": 2.0},
            "torch": {"device": 1.0},
            "steppe": {"host": 2.0, "device": 2.0, "off": 0.001},
        },
        "resnet18/b1 tf32": {"ort": {"device": 0.2}, "torch": {"device": 0.4}, "steppe": {"device": 0.1}},
        "ocr_rec/series tf32": {"ort": {"new": 250.0, "again": 200.0}, "steppe": {"new": 2.5, "again": 2.0, "off": 0}},
        "a|b/0 tf32": {"ort": {"device": 1.0}, "steppe": {"device": 0.1, "off": 1e9, "wrong": True}},
        "c/0 tf32": {"ort": {"device": 1.0}, "steppe": {"error": "crashed with SIGSEGV"}},
        "d/0 tf32": {"ort": {"error": "no"}, "steppe": {"device": 1.0, "off": 0}},
    }
    return results_of("workloads", rows)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the documents, with no results."""
    for page in [*documents.PAGES, documents.CHART]:
        (tmp_path / page).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def test_the_documents_are_up_to_date():
    generated = documents.generate(ROOT, documents.read_kept(ROOT))
    stale = [path.name for path, content in generated.items() if path.read_text("utf-8") != content]
    assert stale == [], "run python -m bench report"


def test_every_kept_result_is_shown():
    shown = {match[2] for match in documents.REGION.finditer((ROOT / "docs/performance.md").read_text("utf-8"))}
    assert {path.stem for path in (ROOT / documents.RESULTS).glob("*.json")} <= shown == set(documents.TABLES)
    assert "<!-- generated: headlines -->" in (ROOT / "README.md").read_text("utf-8")


def test_the_table_takes_the_faster_peer_and_keeps_losses_and_faults(race):
    assert races.race_table(race).splitlines()[2:] == [
        r"| a\|b/0 | tf32 | **wrong** | 1.00 |  |  |  |  | NaN or wrong shape |",
        "| c/0 | tf32 | **failed** | 1.00 |  |  |  |  |  |",
        "| d/0 | tf32 | 1.00 | failed |  |  |  |  | 0 |",
        "| ocr_rec, first sight | tf32 | 2.50 | 250 |  | 100x faster |  |  | 0 |",
        "| ocr_rec, seen before | tf32 | 2.00 | 200 |  | 100x faster |  |  | 0 |",
        "| resnet18/b1 | tf32 | 0.100 | 0.200 | 0.400 | 2.00x faster |  | 7.3% | not checked |",
        "| resnet50/b32 | fp16 | 2.00 | 2.00 | 1.00 | **2.00x slower** | 2.00x faster | 13% | 0.001 |",
    ]


def test_the_headline_names_every_loss_and_fault(race):
    assert races.race_headline(race) == (
        "Against the faster of ONNX Runtime and PyTorch, Steppe is faster on 3 of 7 cases, by 2.00x to 100x. "
        "**Slower on 1**: `resnet50/b32` (2.00x). **Wrong or failed on 2**: `a|b/0` and `c/0`. "
        "No peer has a time for 1."
    )


def test_a_loss_mirrors_a_win_of_its_size(race):
    del race.rows["ocr_rec/series tf32"]
    svg = ElementTree.fromstring(chart.chart({"A & B": race}))
    loss, win = (svg.find(f"{{*}}rect[@fill='{colour}']").attrib for colour in (chart.LOSS, chart.WIN))
    assert loss["width"] == win["width"]
    assert float(loss["x"]) + float(loss["width"]) == float(win["x"])
    assert {"a|b/0 tf32", "wrong", "failed", "2.00x slower, PyTorch"} <= set(svg.itertext())


def test_a_run_of_some_cases_replaces_only_its_own_entries(race):
    race.merge(results_of("workloads", {"resnet18/b1 tf32": {"steppe": {"device": 0.05}}}, "second", commit="def5678"))
    assert races.Line("", "", race.rows["resnet18/b1 tf32"], "device").gain() == 4
    assert provenance.runs_of(race, race.rows["resnet18/b1 tf32"]) == "2; ONNX Runtime 1; PyTorch 1"
    assert provenance.runs_of(race, race.rows["resnet50/b32 fp16"]) == "1"
    assert "Run 2: NVIDIA H200; Steppe at commit def5678" in provenance.describe_runs(race)
    assert "another run" in provenance.in_brief(race)


def test_times_from_two_cards_never_share_a_row(race):
    race.merge(results_of("workloads", {"resnet18/b1 tf32": {"steppe": {"device": 0.05}}}, "second", card="Other"))
    assert list(race.rows["resnet18/b1 tf32"]) == ["steppe"]


def test_a_hunt_shows_its_faults_and_cliffs():
    steppe = [{"off": 0, "device": 0.25}, {"off": 0, "device": 16.0}, {"off": 1.0}, {"error": "no"}, {"skipped": "no"}]
    rows = {str(seed): {"torch": {"program": "p", "device": 1.0}, "steppe": entry} for seed, entry in enumerate(steppe)}
    summary, _, _, _, *table = hunts.hunt_table(results_of("hunt", rows)).splitlines()
    assert summary.startswith(
        "Of 4 programs, **1 wrong and 1 failed**. Against the faster peer, the geometric mean is 2.00x slower. "
        "**Slower on 1**, by up to 16.0x."
    )
    assert table == ["| 2 | p | **wrong** |", "| 3 | p | **failed** |", "| 1 | p | **16.0x slower** |"]


def test_measures_with_other_figures_get_another_table():
    rows = {"a": {"steppe": {"Load, s": 1.2345}}, "b": {"steppe": {"Bits": "same"}}, "c": {"steppe": {"Load, s": 2.0}}}
    assert measures.measure_tables(results_of("load", rows)) == (
        "| Case | Load, s |\n| --- | --: |\n| a | 1.23 |\n| c | 2.00 |\n\n| Case | Bits |\n| --- | --: |\n| b | same |"
    )


@pytest.mark.parametrize(("value", "shown"), [(0, "0"), (0.01234, "0.0123"), (9.999, "10.0"), (-9551.0, "-9,550")])
def test_a_figure_has_three_digits(value, shown):
    assert text.figure(value) == shown


def test_every_workload_has_its_gflop():
    assert {name: set(cases) for name, cases in GFLOP.items()} == {name: set(c) for name, c in recipes.CASES.items()}


def test_a_report_keeps_the_results_and_rewrites_the_documents(race, checkout):
    race.runs["first"]["commit"] = ""
    race.write(checkout / "new")
    assert main(["report", str(checkout / "new/workloads.json"), "--root", str(checkout), "--commit", "fed9876"]) == 0
    assert Results.read(checkout / "bench/results/workloads.json").rows == race.rows
    assert "at fed9876" in (checkout / "README.md").read_text("utf-8")
    assert races.race_table(race) in (checkout / "docs/performance.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rows"', "rows", "not a results file"),
        ('"rows"', '"lines"', "not a results file"),
        ('"first": {', '"other": {', "names no run"),
        ('"workloads"', '"race"', "are kept"),
        ("abc1234", "", "name its commit with --commit"),
        ("NVIDIA H200", "Emulated sm_90", "on the emulator"),
        ('"device": 0.1,', '"device": 0,', "not a positive number"),
        ('"device": 0.1,', '"device": NaN,', "not a positive number"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(old, new, message, race, checkout, capsys):
    race.write(checkout)
    path = checkout / "workloads.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit):
        main(["report", str(path), "--root", str(checkout)])
    assert message in capsys.readouterr().err
    assert not (checkout / "bench").exists()
    assert (checkout / "README.md").read_bytes() == (ROOT / "README.md").read_bytes()
