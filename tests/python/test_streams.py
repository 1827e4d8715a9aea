"""PyTorch's and CuPy's tensors on a real GPU. A slow kernel holds their stream back, so a missing order shows."""

import time

import numpy as np
import pytest

from conftest import EMULATED_CHIPS
from steppe import OrtValue, errors
from support import assert_close, model_from_text, open_session, raises, random_array

pytestmark = pytest.mark.skipif(bool(EMULATED_CHIPS), reason="PyTorch and CuPy need a real GPU")

NEGATE = model_from_text("g (float[N,M] x) => (float[N,M] y) { y = Neg(x) }")
X = random_array((64, 48))
STALL_CYCLES = 200_000_000  # About 0.1 s.


class PyTorch:
    def __init__(self):
        self.module = pytest.importorskip("torch")

    def upload(self, array):
        return self.module.from_numpy(array).cuda()

    def download(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    def side_stream(self):
        return self.module.cuda.stream(self.module.cuda.Stream())

    def default_stream(self):
        return self.module.cuda.stream(self.module.cuda.default_stream())

    def stall(self):
        self.module.cuda._sleep(STALL_CYCLES)

    def wait(self):
        self.module.cuda.synchronize()


class CuPy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        body = f"const long long start = clock64(); while (clock64() - start < {STALL_CYCLES}) {{}}"
        self.spin = self.module.RawKernel(f'extern "C" __global__ void spin() {{ {body} }}', "spin")
        self.streams = []

    def upload(self, array):
        return self.module.asarray(array)

    def download(self, tensor):
        return tensor.get()

    def address(self, tensor):
        return tensor.data.ptr

    def side_stream(self):
        self.streams.append(self.module.cuda.Stream(non_blocking=True))
        return self.streams[-1]

    def default_stream(self):
        return self.module.cuda.Stream.null

    def stall(self):
        self.spin((1,), (1,), ())

    def wait(self):
        self.module.cuda.runtime.deviceSynchronize()


@pytest.fixture(scope="module", params=[PyTorch, CuPy])
def library(request):
    library = request.param()
    # Loading a kernel may wait for the whole GPU, and so hide a missing order.
    library.stall()
    tensor = library.upload(X)
    tensor += library.upload(X)
    library.wait()
    return library


@pytest.fixture
def session():
    """Its memory is allocated and its graph recorded, since those too may wait for the whole GPU."""
    session = open_session(NEGATE, "cuda")
    value = OrtValue.ortvalue_from_numpy(X, "cuda")
    deadline = time.monotonic() + 10
    while session.stats()["graph_runs"] < 3 and time.monotonic() < deadline:
        session.run(None, {"x": value})
        session.run_on_device(None, {"x": X})
    return session


def add_slowly(library, tensor, step):
    library.stall()
    tensor += step


def tensors(library):
    """Zeros, and X."""
    pair = library.upload(np.zeros_like(X)), library.upload(X)
    library.wait()
    return pair


@pytest.mark.parametrize("stream", ["default_stream", "side_stream"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2]], ids=["dense", "turned", "strided"])
def test_a_run_follows_the_producer(library, session, stream, view):
    tensor, step = tensors(library)
    with getattr(library, stream)():
        for count in (1, 2):
            add_slowly(library, tensor, step)
            assert_close(session.run(None, {"x": view(tensor)}), [-count * view(X)])


def test_each_bound_run_follows_the_streams_of_its_input_and_output(library, session):
    (tensor, step), (result, _) = tensors(library), tensors(library)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.from_dlpack(tensor))
    binding.bind_ortvalue_output("y", OrtValue.from_dlpack(result))
    for count in (1, 2, 3):
        with library.side_stream():
            add_slowly(library, tensor, step)
            result += step
            session.run_with_iobinding(binding)
            assert_close([library.download(result)], [-count * X])


def test_an_address_follows_the_default_stream_and_others_when_told(library, session):
    tensor, step = tensors(library)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, library.address(tensor))
    binding.bind_output("y")
    add_slowly(library, tensor, step)
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [-X])
    # Left alone, a run overtakes the producer, so the other tests would fail without their order. Two streams may
    # happen to share a hardware queue, hence several tries.
    overtook = []
    for count in (2, 3, 4):
        with library.side_stream():
            add_slowly(library, tensor, step)
            session.run_with_iobinding(binding)
            overtook.append(not np.allclose(binding.copy_outputs_to_cpu()[0], -count * X))
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            assert_close(binding.copy_outputs_to_cpu(), [-count * X])
    assert any(overtook)


@pytest.mark.parametrize("stream", ["default_stream", "side_stream"])
def test_an_output_is_shared_and_not_reused_while_a_stream_reads_it(library, session, stream):
    total, _ = tensors(library)
    with getattr(library, stream)():
        (value,) = session.run_on_device(None, {"x": X})
        shared, address = library.module.from_dlpack(value), value.data_ptr()
        assert library.address(shared) == address
        add_slowly(library, total, shared)
        del value, shared
        (later,) = session.run_on_device(None, {"x": 5 * X})
        assert later.data_ptr() == address
        assert_close([library.download(total)], [-X])


def test_pytorch_tensors_of_every_kind_serve(session):
    torch = pytest.importorskip("torch")
    host = torch.from_numpy(X)
    negated = torch.complex(host, -host).conj().imag
    for tensor in (host, host.pin_memory(), host.T.contiguous().T, host.cuda().requires_grad_(), negated):
        assert_close(session.run(None, {"x": tensor}), [-X])
    with raises(errors.InvalidArgument, 'input "x", of type Tensor, cannot be read through DLPack'):
        session.run(None, {"x": host.to_sparse()})
    with raises(errors.InvalidArgument, "call resolve_neg()"):
        OrtValue.from_dlpack(negated[:1, :1])
    for name, dtype in (("bfloat16", torch.bfloat16), ("float16", torch.float16), ("bool", torch.bool)):
        model = model_from_text(f"g ({name}[N,M] x) => ({name}[M,N] y) {{ y = Transpose(x) }}")
        tensor = host.cuda().relu().to(dtype)
        (value,) = open_session(model, "cuda").run_on_device(None, {"x": tensor})
        assert torch.equal(torch.from_dlpack(value), tensor.T)
