"""Reading profiles, and what `steppe report` finds in them."""

import gzip
import json
import lzma
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest

import steppe
from profiles import Node, network, on_gpu, ort_text, repeat, scaled, trtexec_layers
from support import model_from_text, raises, random_array, run_program

VERSION_1 = Path(__file__).parents[1] / "data" / "profile_version_1.json"
CLEAN = ort_text(repeat(network(3)))
ODD_NAMES = [
    'say "hi", "then": {go}',
    "path\\to\\node\\",
    "two\nlines",
    "</script><img src=x onerror=document.title='run'><!--",
    "\x1b[2J\x07",
    "слой 🙂",
]
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(autouse=True)
def _work_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content):
    Path("profile.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return steppe.load_profile("profile.json")


def findings(runs, **options):
    return {finding["kind"]: finding for finding in load(ort_text(runs, **options)).report()["findings"]}


def test_the_first_version_of_the_file_opens():
    report = steppe.load_profile(VERSION_1).report()
    assert (report["wall_ms"], report["unprofiled_ms"], report["runs"]) == (1, 0.992, 1)
    parts = {part["label"]: part["ms"] for part in report["breakdown"]}
    assert parts == {"kernels": 0.7, "input copies": 0.18, "readbacks": 0.09, "host": 0.02, "unexplained": 0.01}
    assert [(k["nodes"], k["ms"], k["of_limit"]) for k in report["kernels"]] == [
        (["stem/Conv", "stem/Relu"], 0.5, 0.8),
        (["head/Softmax"], 0.2, 0.05),
    ]
    assert [f["nodes"] for f in report["findings"] if f["kind"] == "far_from_limit"] == [["head/Softmax"]]


def test_what_a_later_release_adds_is_ignored():
    file = json.loads(VERSION_1.read_text())
    file["new"] = file["kernels"][0]["new"] = {"a": [1, "]"]}
    file["runs"][1]["spans"][0].append("new")
    assert load(json.dumps(file, sort_keys=True, indent=1)).report() == steppe.load_profile(VERSION_1).report()


@pytest.mark.parametrize(("name", "unpack"), [("p.json", bytes), ("p.gz", gzip.decompress), ("p.xz", lzma.decompress)])
def test_a_saved_profile_reads_the_same(name, unpack):
    profile = load(CLEAN)
    profile.save(name)
    assert json.loads(unpack(Path(name).read_bytes()))["version"] == 1
    assert steppe.load_profile(name).report() == profile.report()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
        json.dumps(json.loads(CLEAN)),
        json.dumps(sorted(json.loads(CLEAN), key=lambda event: event["ts"]), indent=2, sort_keys=True),
    ],
    ids=["crlf", "bom", "utf16", "gzip", "xz", "one line", "reordered"],
)
def test_every_spelling_gives_the_same_reading(content):
    assert load(content).report() == load(CLEAN).report()


def test_a_cut_off_file_gives_the_reading_of_its_whole_runs():
    runs = repeat(network(1), runs=4)
    expected = load(ort_text(runs[:4])).report() | {"notes": []}
    text = ort_text(runs)
    for end in range(len(ort_text(runs[:4])) - 2, len(text) - 4, 23):
        report = load(text[:end]).report()
        assert "cut off" in report["notes"][0]
        assert report | {"notes": []} == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_a_file_cut_off_in_its_first_run_still_has_nodes(pack):
    packed = pack(ort_text([network(40)]).encode())
    report = load(packed[: len(packed) // 2]).report()
    assert report["kernels"][0]["name"] == "/block0/Conv"
    assert "No run is complete" in report["notes"][1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a profile: it is empty"),
        ("hello", "is not a profile: it is not JSON"),
        (b"\x08\x07\x12", "it looks like an ONNX model"),
        ("[1, 2]", "is not a profile: it holds no timed events"),
        ('{"a": 1}', "is not a profile: it is JSON of another kind"),
        ('{"Layers": []}', "--exportLayerInfo), which holds no times"),
        (ort_text([]), "it ends before the model has run"),
        (CLEAN.replace('"ts" :100,', '"ts" :nan,'), "expected a number at byte"),
        (b"\x1f\x8b" + bytes(range(40)), "its gzip data does not decompress"),
        (VERSION_1.read_text().replace('"version": 1', '"version": 2'), "format version 2, but this Steppe reads"),
        (VERSION_1.read_text().replace('["kernel",1', '["kernel",7'), "a span's kernel is not listed"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_profile_is_refused(content, message):
    with raises(steppe.SteppeError, message):
        load(content)


def test_a_real_trace_of_onnxruntime_adds_up():
    model = model_from_text("g (float[64,64] x) => (float[64,64] y) { [a] t = MatMul(x, x) [b] y = Softmax(t) }")
    model.graph.node[1].name = 'the "last" one'
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for _ in range(5):
        session.run(None, {"x": random_array((64, 64))})
    report = steppe.load_profile(session.end_profiling()).report()
    assert {k["name"]: k["op_type"] for k in report["kernels"]} == {"a": "MatMul", 'the "last" one': "Softmax"}
    assert sum(part["ms"] for part in report["breakdown"]) == pytest.approx(report["wall_ms"], abs=1e-5)


def test_an_if_is_not_charged_for_the_nodes_inside_it():
    inner = Node("inner", "Loop", 20, children=(Node("work", "Conv", 900),))
    report = load(ort_text(repeat([Node("outer", "If", 50, children=(inner,))], noise=0))).report()
    assert {k["name"]: k["ms"] for k in report["kernels"]} == {"work": 0.9, "outer": 0.051, "inner": 0.021}


def test_time_outside_the_nodes_is_no_nodes_fault():
    found = findings(repeat(on_gpu([Node("a", "Conv", 100)]), noise=0), before=300, after=1200)
    assert list(found) == ["outside_nodes"]
    assert found["outside_nodes"]["cost_ms"] == 1.501
    assert "output copies and the last wait for the GPU, 1.20 ms; input copies, 300 µs" in str(found)


def test_nodes_on_the_cpu_are_named_but_not_shape_arithmetic():
    nodes = [
        Node("down", "MemcpyToHost", 40, "CUDA"),
        Node("up", "ConvTranspose", 3000),
        Node("extent", "Gather", 9, size=8),
        Node("back", "MemcpyFromHost", 60, "CUDA"),
    ]
    found = findings(repeat(nodes, noise=0))["cpu_fallback"]
    assert (found["nodes"], found["cost_ms"]) == (["up", "back", "down"], 3.1)
    assert "cpu_fallback" not in findings(repeat(network(2)))


def test_a_slow_algorithm_is_told_from_a_large_convolution():
    small = Node("small", "Conv", 9000, inputs=((1, 8, 32, 32), (8, 1, 3, 3)))
    large = Node("large", "Conv", 9000, inputs=((8, 512, 64, 64), (512, 512, 3, 3)), output=(8, 512, 64, 64))
    found = findings(repeat(on_gpu([small, large])))["slow_convolution"]
    assert found["nodes"] == ["small"]
    assert "cudnn_conv_algo_search" in found["advice"]


def test_stalls_are_told_from_larger_inputs():
    def run(width, us):
        return on_gpu([Node("conv", "Conv", us, inputs=((1, 3, 48, width),)), Node("relu", "Relu", 20)])

    widths = [80, 80, 80, 160, 160, 80, 80]
    stalling = [run(w, 100 if i > 0 and w == widths[i - 1] else 50_100) for i, w in enumerate(widths)]
    found = findings(stalling)["shape_stall"]
    assert (found["nodes"], found["cost_ms"]) == (["conv"], 50)
    assert "even for a shape seen before" in found["text"]
    assert "shape_stall" not in findings([run(w, w * w / 64) for w in widths])


def test_a_node_that_waits_is_not_the_culprit():
    nodes = [
        Node("earlier", "Conv", 30, size=10**9),
        Node("quick", "NonZero", 40),
        Node("cast", "Cast", 10),
        Node("pool", "RoiAlign", 15, size=10**8),
        Node("view", "Reshape", 5, size=10**9),
        Node("slow", "NonZero", 5000),
    ]
    found = findings(repeat(on_gpu(nodes)))
    assert list(found) == ["gpu_wait"]
    assert (found["gpu_wait"]["nodes"], found["gpu_wait"]["inferred"]) == (["pool", "cast"], True)
    assert findings(repeat(nodes))["costliest_operator"]["op_types"] == ["NonZero"]


def test_transposes_are_counted():
    nodes = [Node("in", "Transpose", 300), Node("conv", "ConvTranspose", 1000), Node("out", "Transpose", 200)]
    assert findings(repeat(nodes, noise=0))["transposes"]["title"].startswith("2 Transposes survived")


def test_both_sides_of_a_choice_are_noticed():
    sides = [Node("If_0_then_branch/a", "Gemm", 900), Node("If_0_else_branch/b", "Gemm", 400)]
    assert findings(repeat(sides, noise=0))["both_branches"]["cost_ms"] == 0.4
    assert "both_branches" not in findings([[side] for side in sides * 4])
    shape = sides[0].output
    traced = [Node("a", "Gemm", 900), Node("b", "Gemm", 400), Node("pick", "Where", 9, inputs=((), shape, shape))]
    assert findings(repeat(traced))["both_branches"]["nodes"] == ["pick"]


def test_the_files_of_trtexec():
    layers = {"Reformatting CopyNode for Input Tensor 0 to Conv_0": 0.25, "Conv_0 + PWN(Sigmoid_1, Mul_2)": 0.75}
    report = load(trtexec_layers(layers)).report()
    assert (report["engine"], report["wall_ms"]) == ("tensorrt", 1)
    assert report["kernels"][0]["nodes"] == ["Conv_0", "Sigmoid_1", "Mul_2"]
    assert [finding["kind"] for finding in report["findings"]] == ["costliest_operator", "layout_changes"]
    report = load(json.dumps([{"h2dMs": 0.5, "computeMs": 2, "d2hMs": 0.25}] * 3)).report()
    assert [part["ms"] for part in report["breakdown"]] == [2, 0.5, 0.25]


def test_slices_of_one_track_never_overlap_in_a_trace():
    steppe.load_profile(VERSION_1).save_trace("trace.json")
    slices = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    ends = {}
    for event in slices:
        assert event["ts"] >= ends.get(event["tid"], 0)
        ends[event["tid"]] = event["ts"] + event["dur"]
    launches = [(event["name"], event["ts"], event["dur"]) for event in slices if event["cat"] == "launch"]
    assert launches[2:] == [("stem/Conv", 9200, 500), ("head/Softmax", 9600, 300)]


def write_odd_profiles():
    nodes = [Node(name, "Conv", 1000 - i) for i, name in enumerate(ODD_NAMES)]
    nodes.append(Node("subgraph", "TRTKernel_graph_secret", 100))
    Path("secret_a.json").write_text(ort_text(repeat(nodes, noise=0)), encoding="utf-8")
    Path("secret_b.json").write_text(ort_text(repeat(scaled(nodes, 3))), encoding="utf-8")


@pytest.mark.parametrize("command", ["report secret_a.json", "diff secret_a.json secret_b.json"])
def test_odd_names_stay_text(command):
    write_odd_profiles()
    text = run_program(*command.split(), "--html", "page.html").stdout
    printed = run_program(*command.split(), "--json").stdout
    assert "\\x1b[2J" in text
    assert not re.search("[\x00-\x09\x0b-\x1f]", text + printed)
    result = json.loads(printed)
    assert {name for row in result.get("kernels") or result["causes"] for name in row["nodes"]} > set(ODD_NAMES)
    assert "<img" not in Path("page.html").read_text(encoding="utf-8")


def test_escaped_names_read_as_unescaped_ones():
    events = json.loads(ort_text([[Node(f"name{i}", "Conv", 100 - i) for i in range(len(ODD_NAMES))]]))
    text = json.dumps(events)
    for i, name in enumerate(ODD_NAMES):
        text = text.replace(f"name{i}", json.dumps(name)[1:-1])
    assert [kernel["name"] for kernel in load(text).report()["kernels"]] == ODD_NAMES
    assert load(CLEAN.encode().replace(b"block0", b"\xff")).report()["kernels"][0]["name"] == "/\\xff/Conv"


@pytest.mark.parametrize(
    "command", ["report secret_a.json --trace out.trace", f"report {VERSION_1}", "diff secret_a.json secret_b.json"]
)
def test_anonymized_output_holds_no_name(command):
    write_odd_profiles()
    process = run_program(*command.split(), "--anonymize", "-o", "out.json", "--html", "out.html")
    assert 'Conv "#1"' in process.stdout
    for text in [process.stdout, *(path.read_text(encoding="utf-8") for path in Path().glob("out.*"))]:
        assert not re.search("secret|subgraph|stem/|head/|onerror|слой|2J", text)


def test_a_profile_is_not_overwritten_by_its_own_report():
    load(CLEAN)
    process = run_program("report", "profile.json", "--html", "./profile.json")
    assert (process.returncode, Path("profile.json").read_text()) == (1, CLEAN)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_pages_render_in_a_browser(tmp_path):
    nodes = [replace(node, name=f"{ODD_NAMES[3]}{node.name}") for node in network(750)]
    before = load(ort_text(repeat(nodes, runs=1)))
    before.save_html("report.html")
    steppe.diff(before, load(ort_text(repeat(scaled(nodes, 2), runs=1)))).save_html("diff.html")
    for page in ["report.html", "diff.html"]:
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
        command = [BROWSER, *flags, f"--user-data-dir={tmp_path}/browser", (tmp_path / page).as_uri()]
        document = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
        shown = document[document.index("<main>") : document.index("</main>")]
        assert "50 of 3000 shown" in shown
        assert "<canvas" in shown
        assert "&lt;/script&gt;&lt;img src=x" in shown
        assert "<img" not in shown


def test_a_report_is_labelled_with_its_file():
    Path("old\x1b.json").write_text(VERSION_1.read_text())
    profile = steppe.load_profile("old\x1b.json")
    assert str(profile).startswith("old\\x1b.json: Steppe ")
    profile.save_html("named.html")
    profile.anonymized().save_html("anonymous.html")
    assert "old\\u001b.json" in Path("named.html").read_text()
    assert ".json" not in str(profile.anonymized()) + Path("anonymous.html").read_text()


def test_a_finding_names_the_costliest_node_even_of_a_lesser_operator():
    many = [Node(f"conv{index}", "Conv", 1000) for index in range(10)]
    found = findings(repeat([*many, Node("pool", "RoiAlign", 3000)], noise=0))
    assert found["costliest_operator"]["op_types"] == ["Conv"]
    assert found["costliest_node"]["nodes"] == ["pool"]
    assert 'RoiAlign "pool", takes 3.00 ms' in found["costliest_node"]["title"]
    once = findings(repeat([*many, Node("stem", "Conv", 3000)], noise=0))
    assert ("costliest_node" not in once, once["costliest_operator"]["nodes"][0]) == (True, "stem")
