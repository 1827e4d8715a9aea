"""`steppe diff`: matching nodes, telling causes from noise, and the exit status."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest

import steppe
from profiles import Node, network, on_gpu, ort_text, repeat, scaled, trtexec_layers
from support import run_program

NETWORK = network()


@pytest.fixture(autouse=True)
def _work_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(before, after):
    """Each side is a file's text, or a list of runs."""
    for name, side in [("a.json", before), ("b.json", after)]:
        Path(name).write_text(side if isinstance(side, str) else ort_text(side))
    return steppe.diff("a.json", "b.json")


def matches(diff):
    return sorted(sorted(match["nodes"]) for match in diff.report()["matches"])


def test_noise_is_no_cause():
    profiles = [repeat(NETWORK, noise=0.15, seed=seed) for seed in range(5)]
    for before, after in itertools.combinations(profiles, 2):
        diff = compare(before, after)
        assert (diff.verdict, diff.causes) == ("same", [])


def test_a_busy_machine_asks_for_more_runs():
    busy = [scaled(NETWORK, factor) for factor in [9, 1, 1.4, 1.45, 1.5, 1.2, 1.02, 1]]
    diff = compare(busy, repeat(NETWORK))
    assert (diff.verdict, diff.causes, diff.needs_more_runs) == ("same", [], True)
    assert "More runs would settle it" in " ".join(str(diff).split())
    assert not compare(repeat(NETWORK), repeat(NETWORK, seed=1)).needs_more_runs


@pytest.mark.parametrize("factor", [1.2, 10])
def test_a_slower_machine_is_no_operators_fault(factor):
    diff = compare(repeat(NETWORK), repeat(scaled(NETWORK, factor), seed=1))
    assert (diff.verdict, diff.causes) == ("slower", [])
    assert "points at the machine" in diff.report()["notes"][0]


@pytest.mark.parametrize(("load", "factor", "is_cause"), [(1, 1.2, True), (1.15, 1.2, False), (1.15, 1.5, True)])
def test_a_node_may_feel_a_load_more_than_the_whole_model(load, factor, is_cause):
    nodes = [*NETWORK, Node("align", "RoiAlign", 3000)]
    after = scaled(scaled(nodes, load), factor, lambda node: node.name == "align")
    diff = compare(repeat(nodes), repeat(after, seed=1))
    assert [cause["nodes"] for cause in diff.causes] == [["align"]] * is_cause
    assert diff.needs_more_runs != is_cause


@pytest.mark.parametrize(("factor", "causes"), [(1, []), (1.3, [["/block2/Conv"]])])
def test_a_slower_convolution_shows_through_a_load_that_comes_and_goes(factor, causes):
    def loaded(runs, paces):
        return [scaled(run, pace) for run, pace in zip(runs, itertools.cycle(paces))]

    changed = scaled(NETWORK, factor, lambda node: node.name == "/block2/Conv")
    diff = compare(loaded(repeat(NETWORK, 20), [1, 1.6, 1.2]), loaded(repeat(changed, 20, seed=1), [1.5, 1, 1.1]))
    assert [cause["nodes"] for cause in diff.causes] == causes


@pytest.mark.parametrize(("factor", "causes"), [(1, []), (1.3, [["/block0/Conv"]])])
def test_a_neighbour_that_slows_some_convolutions_is_not_their_fault(factor, causes):
    sensitive = {f"/block{i}/Conv" for i in range(5, 12)}

    def pressed(nodes, factors, seed):
        runs = zip(repeat(nodes, 20, seed=seed), itertools.cycle(factors))
        return [scaled(run, pressure, lambda node: node.name in sensitive) for run, pressure in runs]

    changed = scaled(NETWORK, factor, lambda node: node.name == "/block0/Conv")
    diff = compare(pressed(NETWORK, [1, 1.05, 1.3], 0), pressed(changed, [1.4, 1.6, 1.7], 1))
    assert [cause["nodes"] for cause in diff.causes if len(cause["nodes"]) == 1] == causes
    assert diff.needs_more_runs
    assert "the machine was unsteady" in " ".join(diff.report()["notes"])


@pytest.mark.parametrize("drift", [0.95, 1, 1.15])
@pytest.mark.parametrize("name", ["/block0/Conv", "/block5/Conv"])
def test_one_slower_convolution_comes_first(name, drift):
    slower = scaled(scaled(NETWORK, drift), 1.3, lambda node: node.name == name)
    diff = compare(repeat(NETWORK), repeat(slower, seed=1))
    assert [(cause["nodes"], cause["op_types"]) for cause in diff.causes] == [([name], ["Conv"])]
    assert drift < 1 or diff.verdict == "slower"


def test_every_convolution_being_slower_is_not_taken_for_the_machine():
    diff = compare(repeat(NETWORK), repeat(scaled(NETWORK, 1.3, lambda node: node.op == "Conv"), seed=1))
    assert [cause["op_types"] for cause in diff.causes] == [["Conv"]] * 12
    assert diff.causes[0]["delta_ms"] == pytest.approx(1.2, rel=0.1)


def test_many_small_changes_make_one_cause():
    diff = compare(repeat(NETWORK), repeat(scaled(NETWORK, 1.6, lambda node: node.op == "Relu"), seed=1))
    assert [(cause["op_types"], len(cause["nodes"])) for cause in diff.causes] == [(["Relu"], 12)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["/a/Conv:FusedConv"], ["/a/Conv:Conv", "/a/Relu:Relu"]),
        (["/a/Conv:Conv", "/a/Relu:Relu"], ["/a/Relu_output_0_nchwc:Conv"]),
        (["/a/MatMul:MatMul", "/a/Add:Add"], ["/a/MatMul/MatMulAddFusion:Gemm"]),
        (["fused /a/Gemm:FusedGemm"], ["/a/Gemm_token_7:Gemm", "/a/Relu:Relu"]),
        (["/a/Mean:ReduceMean", "/a/Sub:Sub", "/a/Div:Div"], ["norm:LayerNormalization"]),
        (["_inlfunc_f_token_3:Cast"], ["_inlfunc_f_token_90:Cast"]),
        (["Memcpy:MemcpyToHost"], ["Memcpy_token_4:MemcpyToHost", "Memcpy_token_5:MemcpyFromHost"]),
    ],
)
def test_renamed_and_fused_nodes_match(before, after):
    def runs(nodes):
        middle = [Node(*node.split(":"), 600 / len(nodes)) for node in nodes]
        return repeat([Node("first", "Pad", 50), *middle, Node("last", "Softmax", 50)])

    diff = compare(runs(before), runs(after))
    assert matches(diff) == sorted([["first"], ["last"], sorted({node.split(":")[0] for node in before + after})])
    assert (diff.causes, diff.report()["matched_percent"]) == ([], 100)


def test_unnamed_nodes_match_though_their_numbers_shift():
    def runs(first):
        return repeat([Node(f"Conv_{first + i}", "Conv", 500 * (i + 1)) for i in range(3)])

    assert matches(compare(runs(0), runs(1))) == [["Conv_0", "Conv_1"], ["Conv_1", "Conv_2"], ["Conv_2", "Conv_3"]]


def test_profiles_that_were_anonymized_apart_still_compare():
    slower = scaled(NETWORK, 2, lambda node: node.name == "/block1/Conv")
    compare(repeat(NETWORK), repeat([Node("new", "Cast", 1), *slower]))
    diff = steppe.diff(*(steppe.load_profile(name).anonymized() for name in ["a.json", "b.json"]))
    assert [cause["nodes"] for cause in diff.causes] == [["#6", "#5"]]


def test_layers_of_tensorrt_match_nodes_of_onnxruntime():
    nodes = [Node("Conv_0", "Conv", 900), Node("Relu_1", "Relu", 100), Node("MaxPool_2", "MaxPool", 500)]
    diff = compare(repeat(nodes, noise=0), trtexec_layers({"Conv_0 + Relu_1": 0.25, "MaxPool_2": 0.5}))
    assert diff.verdict == "faster"
    assert [(cause["nodes"], cause["delta_ms"]) for cause in diff.causes] == [(["Conv_0", "Relu_1"], -0.75)]
    assert "2 nodes became 1 layer" in diff.causes[0]["reason"]


def test_kernels_of_steppe_match_nodes_of_onnxruntime():
    nodes = [Node("stem/Relu_output_0_nchwc", "Conv", 1500), Node("head/Softmax", "Softmax", 200)]
    diff = compare(repeat(nodes, noise=0), (Path(__file__).parents[1] / "data" / "profile_version_1.json").read_text())
    assert matches(diff) == [["head/Softmax"], ["stem/Conv", "stem/Relu", "stem/Relu_output_0_nchwc"]]
    assert (diff.causes[0]["op_types"], diff.causes[0]["delta_ms"]) == (["Conv", "Relu"], -1)


def steppe_text(kernels, gap):
    """A profile of kernels, each given as its nodes' names and its microseconds, with gaps between them."""
    spans, now = [], 0
    for index, (_, us) in enumerate(kernels):
        spans += [["kernel", index, -1, now, now + us], ["wait", -1, 0, now + us, now + us + gap]]
        now += us + gap
    profile = json.loads((Path(__file__).parents[1] / "data" / "profile_version_1.json").read_text())
    nodes = [[{"name": name, "op_type": name.title()} for name in names.split()] for names, _ in kernels]
    profile["kernels"] = [profile["kernels"][0] | {"nodes": some, "on_gpu": True} for some in nodes]
    run = profile["runs"][0] | {"wall_us": now, "warm_up": False, "spans": spans, "launches": []}
    return json.dumps(profile | {"labels": ["gaps between kernels"], "runs": [run] * 8})


@pytest.mark.parametrize(("fused_us", "verdict"), [(12, "same"), (16, "slower")])
def test_a_fused_kernel_is_credited_with_the_gaps_that_it_closes(fused_us, verdict):
    rest = ("gemm", 300)
    before = steppe_text([("pad", 2), ("conv", 4), ("relu", 2), rest], gap=2)
    diff = compare(before, steppe_text([("pad conv relu", fused_us), rest], gap=2))
    assert (diff.verdict, len(diff.causes)) == (verdict, verdict == "slower")


def test_a_node_that_left_the_gpu_and_its_copies():
    before = on_gpu([Node("conv", "Conv", 60), Node("up", "ConvTranspose", 40)])
    after = [before[0], Node("Memcpy", "MemcpyToHost", 90, "CUDA"), replace(before[1], us=3000, provider="CPU")]
    titles = [cause["title"] for cause in compare(repeat(before), repeat(after)).causes]
    assert titles == ['ConvTranspose "up" left the GPU', "Copies between the GPU and the CPU are new"]


def test_a_longer_wait_names_the_work_before_it():
    nodes = on_gpu([Node("pool", "RoiAlign", 15), Node("count", "NonZero", 2000)])
    (cause,) = compare(repeat(nodes), repeat(scaled(nodes, 2, lambda node: node.op == "NonZero"))).causes
    assert (cause["nodes"], cause["inferred"]) == (["pool"], True)


def test_time_outside_the_nodes_is_a_cause():
    runs = repeat(on_gpu([Node("conv", "Conv", 100)]))
    (cause,) = compare(ort_text(runs, before=100), ort_text(runs, before=600)).causes
    assert (cause["title"], cause["delta_ms"]) == ("Time outside the nodes grew: input copies", 0.5)


@pytest.mark.parametrize(("words", "status"), [("a b", 0), ("a b 20", 3), ("a b 120", 0), ("b a 0", 0), ("a a 0", 0)])
def test_the_exit_status(words, status):
    compare(repeat(NETWORK), repeat(scaled(NETWORK, 2)))
    before, after, *limit = words.split()
    process = run_program("diff", f"{before}.json", f"{after}.json", "--json", *(f"--fail-above={x}" for x in limit))
    assert process.returncode == status
    assert json.loads(process.stdout)["verdict"] == {"ab": "slower", "ba": "faster", "aa": "same"}[before + after]


def test_each_side_is_labelled_with_its_file_and_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = json.loads((Path(__file__).parents[1] / "data" / "profile_version_1.json").read_text())
    for name, version in (("old.json", "1.2.3"), ("new.json", "1.3.0")):
        file["environment"]["version"] = version
        Path(name).write_text(json.dumps(file))
    diff = steppe.diff("old.json", "new.json")
    assert "Before   old.json: Steppe 1.2.3 on " in str(diff)
    assert "After    new.json: Steppe 1.3.0 on " in str(diff)
    assert [diff.report()[side]["file"] for side in ("before", "after")] == ["old.json", "new.json"]
    hidden = steppe.diff("old.json", "new.json", anonymize=True)
    assert ".json" not in str(hidden) + json.dumps(hidden.report())
