"""Runs between PyTorch's kernels, on its streams and in its graphs. A slow kernel holds the stream back."""

import gc
import re

import onnx
import pytest

from conftest import EMULATED_CHIPS
from steppe import OrtValue, errors
from support import ROOT, model_from_text, open_session, raises, random_array

if EMULATED_CHIPS:
    pytest.skip("PyTorch needs a real GPU", allow_module_level=True)
torch = pytest.importorskip("torch")

STALL_CYCLES = 400_000_000  # About 0.2 s.
LAYERS = "a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  d = Softmax(c)"
DENSE = f"g (float[N,256] x) => (float[N,256] y) {{ {LAYERS}  y = MatMul(d, w) }}"
BRANCH = f"""g (float[N,256] x) => (float[N,256] y) <float zero = {{0}}> {{
    total = ReduceSum <keepdims = 0> (x)  positive = Greater(total, zero)
    y = If(positive) <then_branch = a () => (float[N,256] d) {{ {LAYERS} }},
                      else_branch = b () => (float[N,256] q) {{ q = Neg(x) }}> }}"""
POSITIVES = "g (float[N] x) => (float[?] y) <float zero = {0}> { above = Greater(x, zero)  y = Compress(x, above) }"


def session_of(text, precision="tf32"):
    weights = {"w": random_array((256, 256)) / 16} if "w)" in text else None
    return open_session(model_from_text(text, initializers=weights), "cuda", precision)


def step(session, x):
    (y,), _ = session.enqueue(None, {"x": x * 2}, torch.cuda.current_stream())
    return torch.from_dlpack(y) + 1


def blocking_step(session, x):
    (y,) = session.run_on_device(None, {"x": x * 2})
    return torch.from_dlpack(y) + 1


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("make_stream", [torch.cuda.Stream, torch.cuda.default_stream], ids=["side", "default"])
def test_a_pipeline_does_not_wait_and_has_the_blocking_bits(precision, make_stream):
    session, xs, stream = session_of(DENSE, precision), torch.randn(200, 64, 256, device="cuda"), make_stream()
    expected = torch.stack([blocking_step(session, x) for x in xs])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert torch.equal(torch.stack([step(session, x) for x in xs]), expected)
        torch.cuda._sleep(STALL_CYCLES)
        results = [step(session, x) for x in xs[:8]]
        assert not stream.query()
        del session
        assert torch.equal(torch.stack(results), expected[:8])


def test_an_input_on_another_stream_is_followed():
    session, x = session_of(DENSE), torch.randn(64, 256, device="cuda")
    expected = blocking_step(session, x)
    torch.cuda._sleep(STALL_CYCLES)
    (y,), _ = session.enqueue(None, {"x": x * 2}, torch.cuda.Stream())
    assert torch.equal(torch.from_dlpack(y) + 1, expected)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("text", [DENSE, BRANCH], ids=["products", "an If"])
def test_a_pipeline_is_one_graph_that_outlives_its_session(text, precision):
    session, x, graph = session_of(text, precision), torch.zeros(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    xs = [torch.rand_like(x), -torch.rand_like(x), torch.rand_like(x)]
    expected = [blocking_step(session, blocking_step(session, one) - 1) for one in xs]
    with torch.cuda.graph(graph):
        result = step(session, step(session, x) - 1)
    del session
    gc.collect()
    for one, wanted in zip(xs, expected, strict=True):
        x.copy_(one)
        graph.replay()
        assert torch.equal(result, wanted)


def test_bound_tensors_are_captured_and_a_refusal_spoils_nothing():
    session, refused, graph = session_of(DENSE), session_of(POSITIVES), torch.cuda.CUDAGraph()
    x, y = torch.randn(64, 256, device="cuda"), torch.zeros(64, 256, device="cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(x))
    binding.bind_ortvalue_output("y", OrtValue.from_dlpack(y))
    expected = blocking_step(session, x)
    with torch.cuda.graph(graph):
        x *= 2
        with raises(errors.InvalidArgument, 'the shape of output "y" depends on data'):
            refused.enqueue(None, {"x": x[0]}, torch.cuda.current_stream())
        session.enqueue_with_iobinding(binding, torch.cuda.current_stream())
        y += 1
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize(("word", "count"), [("import torch", 3), ("gpu_tensors", 1)])
def test_the_serving_examples_run(word, count, tmp_path, monkeypatch):
    text = """g (float[N,3,224,224] image) => (float[N,1000] probabilities) {
        means = GlobalAveragePool(image)  rows = Flatten(means)  scores = MatMul(rows, w)
        probabilities = Softmax(scores) }"""
    onnx.save(model_from_text(text, initializers={"w": random_array((3, 1000))}), tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"^```python\n(.*?)^```$", (ROOT / "docs/serving.md").read_text(), re.MULTILINE | re.DOTALL)
    examples = [example for example in examples if word in example]
    assert len(examples) == count
    for example in examples:
        names = {}
        exec(example, names)
        torch.cuda.synchronize()
        result = names["probabilities"]
        assert (result.cpu() if torch.is_tensor(result) else result).numpy().sum() == pytest.approx(1, abs=1e-4)
