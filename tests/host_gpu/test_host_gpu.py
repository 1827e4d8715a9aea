"""The emulated GPU itself: it computes what a GPU does, and it reports the mistakes that it is there to find."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
import pytest

from support import ROOT, random_array

KERNEL = """
#include "sm90_intrinsics.cuh"
using namespace steppe;
struct Parameter {{ TensorMap map; float* in; float* out; }};
extern "C" __global__ __launch_bounds__(256) void kernel(const Parameter p) {{
  const int t = threadIdx.x;
  float* shared = reinterpret_cast<float*>(shared_memory());
  const unsigned tile = shared_address(shared);
  {}
}}
"""
HEADERS = [ROOT / "src/cuda/kernels/operand_types.cuh", ROOT / "src/ir/scalar_math.h"]
TEXTS = (c_char_p * len(HEADERS))(*(header.read_bytes() for header in HEADERS))
NAMES = (c_char_p * len(HEADERS))(*(header.name.encode() for header in HEADERS))
SHARED_BYTES = 16384
CLUSTER, OVERLAP = 4, 6


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class Config(ctypes.Structure):
    _fields_ = (("extents", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


class Emulator:
    """Calls the library as the engine does, and raises its errors."""

    def __init__(self):
        self.library = ctypes.CDLL(ROOT / "build" / "tests" / "libsteppe_host_gpu.so")
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", 0))
        self.stream = self.make("cuStreamCreate", 0)
        self.map = bytes(128)

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            text = c_char_p()
            self.library.cuGetErrorString(code, byref(text))
            raise RuntimeError(text.value.decode())

    def make(self, name, *arguments):
        made = c_void_p()
        self.call(name, byref(made), *arguments)
        return made

    def upload(self, array):
        memory = self.make("cuMemAlloc_v2", c_size_t(array.nbytes))
        self.call("cuMemcpyAsync", memory, array.ctypes, c_size_t(array.nbytes), self.stream)
        return memory

    def download(self, memory, shape):
        array = np.empty(shape, np.float32)
        self.call("cuMemcpyAsync", array.ctypes, memory, c_size_t(array.nbytes), self.stream)
        return array

    def map_pixels(self, memory, shape, lower, upper, steps):
        """An im2col map of float32[N,H,W,C] that loads 64 pixels of 32 channels, swizzled."""
        room = np.zeros(192, np.uint8)
        aligned = room[-room.ctypes.data % 64 :][:128]
        extents = np.array(shape[::-1], np.uint64)
        tensor = (7, 4, memory, extents.ctypes, (4 * np.cumprod(extents)).ctypes)
        box = ((c_int * 2)(*lower), (c_int * 2)(*upper), 32, 64, (c_uint * 4)(1, *steps, 1))
        self.call("cuTensorMapEncodeIm2col", aligned.ctypes, *tensor, *box, 0, 3, 0, 0)
        self.map = aligned.tobytes()

    def launch(self, body, source, result, threads=128, blocks=2, attribute=None):
        program = self.make(
            "nvrtcCreateProgram", KERNEL.format(body).encode(), b"kernel.cu", len(HEADERS), TEXTS, NAMES
        )
        self.call("nvrtcCompileProgram", program, 1, byref(c_char_p(b"-arch=sm_90a")))
        image = ctypes.create_string_buffer(1 << 16)
        self.call("nvrtcGetCUBIN", program, image)
        function = self.make("cuModuleGetFunction", self.make("cuModuleLoadData", image), b"kernel")
        attributes = Attribute(attribute or 0, (blocks, 1, 1))
        config = Config((blocks, 1, 1, threads, 1, 1, SHARED_BYTES), self.stream, ctypes.addressof(attributes), 1)
        parameter = self.map + bytes(source) + bytes(result) + bytes(48)
        self.call("cuLaunchKernelEx", byref(config), function, byref(c_char_p(parameter)), None)

    def run(self, body, array, shape, **options):
        result = self.upload(np.zeros(shape, np.float32))
        self.launch(body, self.upload(array), result, **options)
        return self.download(result, shape)


@pytest.fixture
def emulator():
    emulator = Emulator()
    if emulator.make("cuDeviceGetAttribute", 75, 0).value != 9:
        pytest.skip("the first emulated chip is not an sm_90")
    return emulator


def test_shuffles_and_barriers(emulator):
    body = """
        float sum = p.in[blockIdx.x * 128 + t];
        for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
        if (t % 32 == 7) shared[t / 32] = sum;
        __syncthreads();
        if (t == 64) p.out[blockIdx.x] = shared[0] + shared[1] + shared[2] + shared[3];"""
    values = random_array((2, 128), np.int32).astype(np.float32)
    np.testing.assert_array_equal(emulator.run(body, values, 2), values.sum(axis=1))


@pytest.mark.parametrize(
    ("dtype", "multiply"),
    [(np.float16, "mma_sync<OperandType::kFloat16>"), (np.float32, "mma_sync<OperandType::kTf32>")],
)
def test_a_warp_multiplies(emulator, dtype, multiply):
    body = f"""
        cp_async(shared + 4 * t, p.in + 4 * t, true);
        cp_async(shared + 128 + 4 * t, p.in + 128 + 4 * t, true);
        cp_async_wait_all();
        __syncwarp();
        unsigned a[4], b[4];
        ldmatrix(a, shared + t % 16 * 8 + t / 16 * 4);
        ldmatrix(b, shared + 128 + t % 8 * 8 + t / 8 % 2 * 4);
        float sums[4] = {{}};
        {multiply}(sums, a, b[0], b[1]);
        for (int i = 0; i < 4; ++i) p.out[(t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = sums[i];"""
    rows = random_array((32, 32 // np.dtype(dtype).itemsize), np.int32).astype(dtype)
    np.testing.assert_array_equal(emulator.run(body, rows, (16, 8), threads=32), rows[:16] @ rows[16:24].T)


def test_a_warpgroup_multiplies_what_an_im2col_load_brings(emulator):
    body = """
        const unsigned full = tile + 12288;
        if (t == 0) mbarrier_init(full, 1);
        __syncthreads();
        if (t == 0) {
          mbarrier_arrive_expect_tx(full, 12288);
          tma_load_im2col(tile, p.map, 0, -1, -1, 0, 2, 1, full);
          tma_load_bulk(tile + 8192, p.in, 4096, full);
        }
        mbarrier_wait(full, 0);
        float sums[16] = {};
        const auto a = tile >> 4 | 64ull << 32 | 1ull << 62;
        wgmma_fence();
        for (int k = 0; k < 4; ++k) wgmma<OperandType::kTf32, 32>(sums, a + 2 * k, a + 512 + 2 * k);
        wgmma_commit();
        wgmma_wait<0>();
        for (int i = 0; i < 16; ++i)
          p.out[(t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8) * 32 + i / 4 * 8 + t % 4 * 2 + i % 2] = sums[i];"""
    image = random_array((3, 5, 7, 24), np.int32).astype(np.float32)
    weights = random_array((32, 32), np.int32, seed=1).astype(np.float32)
    swizzled = np.stack([row.reshape(8, 4)[np.arange(8) ^ i % 8] for i, row in enumerate(weights)])
    emulator.map_pixels(emulator.upload(image), image.shape, lower=(-1, -1), upper=(-1, -1), steps=(2, 1))

    # One tap of a 3x3 convolution with padding 1 and strides (1, 2). The batch ends after 60 of the 64 pixels.
    taps = np.pad(image, ((0, 1), (1, 1), (1, 1), (0, 8)))[:, 1:6, 2::2].reshape(-1, 32)[:64]
    np.testing.assert_array_equal(emulator.run(body, swizzled, (64, 32)), taps @ weights.T)


SEND = """
    const unsigned full = tile + 4096;
    const int peer = blockIdx.x ^ 1;
    if (t == 0) mbarrier_init(full, 1), mbarrier_arrive_expect_tx(full, 2048);
    {}
    store_to_peer(address_in_peer(tile + 16 * t, peer), p.in[blockIdx.x], 0, 0, t, address_in_peer(full, peer));
    mbarrier_wait(full, 0);
    if (t == 0) p.out[blockIdx.x] = shared[0] + shared[511];"""


def test_blocks_of_a_cluster_send_to_each_other(emulator):
    got = emulator.run(SEND.format("cluster_arrive(); cluster_wait();"), np.float32([1, 2]), 2, attribute=CLUSTER)
    assert got.tolist() == [129, 128]


@pytest.mark.parametrize(
    "body",
    [
        "p.out[t] = shared[t];",
        "shared[t] = 1; p.out[t] = shared[t ^ 64];",
        "shared[4 * t] = 1; cp_async(shared + 4 * t, p.in, true); p.out[t] = shared[4 * t];",
    ],
)
def test_what_has_not_been_written_yet_reads_as_nan(emulator, body):
    assert np.isnan(emulator.run(body, np.ones(4, np.float32), 128)).any()


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("p.out[t + 1] = 0;", {}, "thread 127 of 128: a store of 4 bytes reaches .* byte 512 of an allocation of 512"),
        ("p.out[0] = shared[4096];", {}, "a load of 4 bytes at shared address 0x4400 is outside"),
        ("p.out[0] = reinterpret_cast<float4*>(p.in + 2)->x;", {}, "is not aligned to 16 bytes"),
        ("float few[4] = {}; p.out[0] = few[t];", {}, "the index 4 is outside its array"),
        ("if (t == 0) mbarrier_init(tile, 2); __syncthreads(); mbarrier_wait(tile, 0);", {}, "lacks 2 of 2 arrivals"),
        ("if (t < 16) __syncwarp(); else __syncthreads();", {}, "threads 16 to 127: at barrier 0"),
        (SEND.format("__syncthreads();"), {"attribute": CLUSTER}, "no mbarrier has been initialised"),
        ("", {"threads": 512}, "has 512 threads in a block, and is compiled for 256"),
        ("", {"blocks": 9, "attribute": CLUSTER}, "cannot split a grid of 9x1x1"),
        ("nonsense;", {}, "does not compile"),
    ],
)
def test_mistakes_are_reported(emulator, body, options, message):
    with pytest.raises(RuntimeError, match=message):
        emulator.run(body, np.ones(8, np.float32), 128, **options)


def test_a_kernel_that_starts_early_must_wait_before_it_reads(emulator):
    first, second, third = (emulator.upload(np.full(128, value, np.float32)) for value in (1, 2, 3))
    emulator.launch("p.out[t] = p.in[t];", first, second)
    emulator.launch("grid_dependency_wait(); p.out[t] = p.in[t];", second, third, attribute=OVERLAP)
    assert (emulator.download(third, 128) == 1).all()

    emulator.launch("p.out[t] = p.in[t];", first, second)
    emulator.launch("p.out[t] = p.in[t]; grid_dependency_wait();", second, third, attribute=OVERLAP)
    with pytest.raises(RuntimeError, match=r"race: reads .* has not passed griddepcontrol\.wait"):
        emulator.download(third, 128)


def test_tensor_maps_keep_to_the_drivers_limits(emulator):
    memory = emulator.upload(np.zeros(4, np.float32))
    with pytest.raises(RuntimeError, match="a pitch of 12 bytes"):
        emulator.map_pixels(memory, (1, 4, 4, 3), (0, 0), (0, 0), (1, 1))
    with pytest.raises(RuntimeError, match="not within -128 to 127"):
        emulator.map_pixels(memory, (1, 4, 4, 4), (-129, 0), (0, 0), (1, 1))
