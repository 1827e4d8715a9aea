"""`steppe profile`: what it measures."""

import json
import subprocess
from itertools import pairwise

import numpy as np
import pytest

import steppe
from steppe import errors
from support import ROOT, model_from_text, raises, random_array, run_program

X = random_array((16, 32))
PRODUCTS = """g (float[N,32] x) => (float[N,32] y) {
    [first] a = MatMul(x, w)  [relu] b = Relu(a)  [second] y = MatMul(b, w)
}"""


def model(text):
    constants = {"w": random_array((32, 32), seed=1), "zero": np.float32(0)}
    return model_from_text(text, initializers=constants).SerializeToString()


def measure(text, feed, device, folder, **options):
    """The saved profile, after checking that no instant of it is charged twice."""
    steppe.profile(model(text), feed, device=device, precision="fp32", runs=2, **options).save(folder / "p.json")
    saved = json.loads((folder / "p.json").read_text())
    for run in saved["runs"]:
        times = [0, *(time for span in run["spans"] for time in span[3:]), run["wall_us"]]
        assert all(earlier <= later + 0.01 for earlier, later in pairwise(times))
        assert {span[1] for span in run["spans"] if span[0] == "kernel"} <= {launch[0] for launch in run["launches"]}
    return saved


def launches(saved, node, run=0):
    """The output, flops, bytes and limit of each launch of the kernel that the node heads."""
    return [
        (saved["labels"][shapes], *work)
        for kernel, shapes, _, _, *work in saved["runs"][run]["launches"]
        if [node] == [one["name"] for one in saved["kernels"][kernel]["nodes"][:1]]
    ]


def test_each_kernel_has_its_time_and_work_at_each_shape(device, tmp_path):
    saved = measure(PRODUCTS, [{"x": X}, {"x": X[:4]}], device, tmp_path)
    assert [run["shapes"] for run in saved["runs"]] == ["16x32", "16x32", "4x32", "4x32"]
    assert len(saved["unprofiled_us"]) == 4
    assert saved["notes"] == []  # On a GPU, there would be one had it not replayed its graph.
    for index, rows in (0, 16), (2, 4):
        ((output, flops, moved, limit),) = launches(saved, "second", index)
        assert (output, flops, moved) == (f"float32[{rows},32]", 2 * rows * 32 * 32, 4 * (2 * rows + 32) * 32)
        assert (limit > 0) == (device == "cuda")
    run = saved["runs"][0]
    kinds = {span[0] for span in run["spans"]}
    if device == "cpu":
        assert kinds == {"host", "kernel"}
        assert sum(end - start for *_, start, end in run["spans"]) == pytest.approx(run["wall_us"], abs=0.1)
    else:
        assert kinds >= {"host", "kernel", "copy"}
        assert "readbacks" not in saved["labels"]


@pytest.mark.parametrize(("sign", "taken", "skipped"), [(1, "up", "down"), (-1, "down", "up")])
def test_only_the_branch_that_ran_is_charged(device, tmp_path, sign, taken, skipped):
    text = """g (float[16,32] x) => (float[16,32] y) {
        total = ReduceSum<keepdims=0>(x)  positive = Greater(total, zero)
        y = If(positive) <then_branch = t () => (float[16,32] a) { [up] a = MatMul(x, w) },
                          else_branch = e () => (float[16,32] b) { n = Neg(x)  [down] b = MatMul(n, w) }>
    }"""
    saved = measure(text, {"x": sign * abs(X)}, device, tmp_path)
    assert (len(launches(saved, taken)), launches(saved, skipped)) == (1, [])


def test_a_loop_has_a_launch_for_each_iteration(device, tmp_path):
    text = """g (float[N,32] x, int64 n) => (float[?,32] y) {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[?,32] rows) => (bool again, float[?,32] more) {
            again = Identity(go)  [step] product = MatMul(rows, w)  more = Concat<axis=0>(product, x)
        }>
    }"""
    saved = measure(text, {"x": X[:1], "n": np.array(9)}, device, tmp_path)
    assert [flops for _, flops, *_ in launches(saved, "step") if flops] == [2 * 32 * 32 * rows for rows in range(1, 10)]


def test_work_follows_a_count_and_not_its_bound(device, tmp_path):
    text = """g (float[16,32] x, bool[16] mask) => (float[?,32] y) {
        kept = Compress<axis=0>(x, mask)  [product] y = MatMul(kept, w)
    }"""
    saved = measure(text, {"x": X, "mask": np.arange(16) < 3}, device, tmp_path, without_copies=True)
    assert [launch[:2] for launch in launches(saved, "product") if launch[1]] == [("float32[3,32]", 2 * 3 * 32 * 32)]


def test_the_command_writes_a_profile_that_report_reads(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model(PRODUCTS))
    command = "profile", tmp_path / "m.onnx", "--device", "cpu", "--runs", 3, "-o"
    measured = run_program(*command, tmp_path / "p.json.gz", "--html", tmp_path / "p.html")
    assert "second" in measured.stdout
    assert "second" in run_program("report", tmp_path / "p.json.gz").stdout
    assert "second" in (tmp_path / "p.html").read_text()
    assert "is the model" in run_program(*command, tmp_path / "m.onnx").stderr
    with raises(errors.InvalidArgument, "there are no inputs"):
        steppe.profile(model(PRODUCTS), [])


NVTX_TOOL = """
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
static int push(const char* name) { return fprintf(stderr, "push %s\\n", name); }
static int pop(void) { return fputs("pop\\n", stderr); }
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
  NvtxFunctionTable table;
  unsigned size;
  const NvtxExportTableCallbacks* callbacks = get(NVTX_ETID_CALLBACKS);
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""


@pytest.mark.parametrize("folded", ["BatchNormalization(c, s, s, s, s)", "Mul(c, s3)"])
def test_a_convolution_heads_the_kernel_that_others_fold_into(folded, device, tmp_path):
    text = f"g (float[1,16,6,6] x) => (float[1,16,6,6] y) {{ [conv] c = Conv(x, w)  [folded] y = {folded} }}"
    scale = np.linspace(1, 2, 16, dtype=np.float32)
    constants = {"w": random_array((16, 16, 1, 1)), "s": scale, "s3": scale.reshape(16, 1, 1)}
    file = model_from_text(text, initializers=constants).SerializeToString()
    steppe.profile(file, {"x": random_array((1, 16, 6, 6))}, device=device, runs=1).save(tmp_path / "p.json")
    kernels = json.loads((tmp_path / "p.json").read_text())["kernels"]
    (kernel,) = [kernel for kernel in kernels if kernel["kind"] == "conv"]
    assert [node["name"] for node in kernel["nodes"]] == ["conv", "folded"]


def test_nvtx_ranges_name_the_nodes(tmp_path):
    cache = (ROOT / "build" / "CMakeCache.txt").read_text()
    headers = cache.partition("\nCUDA_HEADERS:")[2].partition("=")[2].partition("\n")[0]
    compile_tool = ["cc", "-shared", "-fPIC", "-I", headers, "-x", "c", "-", "-o", tmp_path / "tool.so"]
    subprocess.run(compile_tool, input=NVTX_TOOL, text=True, check=True)
    (tmp_path / "m.onnx").write_bytes(model(PRODUCTS))
    np.save(tmp_path / "x.npy", X)
    command = "run", tmp_path / "m.onnx", "--device", "cpu", "--input", tmp_path / "x.npy"
    ran = run_program(*command, env={"NVTX_INJECTION64_PATH": str(tmp_path / "tool.so")})
    assert 'push MatMul "second"\npop\n' in ran.stderr
