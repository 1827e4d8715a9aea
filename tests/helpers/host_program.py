"""A host program with streams and captured graphs of its own."""

import contextlib
import ctypes
import os

from steppe import OrtValue

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def on_gpu(array):
    return OrtValue.ortvalue_from_numpy(array, "cuda")


class Graph:
    """Empty until its capture has ended."""

    def __init__(self, driver):
        self.driver, self.handle, self.instance = driver, ctypes.c_void_p(), None

    def launch(self):
        if self.instance is None:
            self.instance = self.driver.make("cuGraphInstantiateWithFlags", self.handle, ctypes.c_ulonglong(0))
            self.driver.call("cuGraphDestroy", self.handle)
        self.driver.call("cuGraphLaunch", self.instance, self.driver.stream)

    def destroy(self):
        self.driver.call(*(("cuGraphExecDestroy", self.instance) if self.instance else ("cuGraphDestroy", self.handle)))


class Driver:
    """Calls the CUDA driver, or the emulator. Its non-blocking stream passes for one of PyTorch's."""

    def __init__(self, gpu=0):
        self.library = ctypes.CDLL(os.environ.get("STEPPE_CUDA_DRIVER") or "libcuda.so.1")
        self.call("cuInit", 0)
        self.context = self.make("cuDevicePrimaryCtxRetain", gpu)
        self.call("cuCtxSetCurrent", self.context)
        self.stream = self.make("cuStreamCreate", 1)
        self.cuda_stream = self.stream.value

    def call(self, name, *arguments):
        if code := getattr(self.library, name)(*arguments):
            text = ctypes.c_char_p()
            self.library.cuGetErrorString(code, ctypes.byref(text))
            raise RuntimeError(text.value.decode())

    def make(self, name, *arguments):
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made), *arguments)
        return made

    def copy(self, source, target):
        """Queues a copy between two values on the GPU, which stands for a kernel of the host program's."""
        words = target.data_ptr(), source.data_ptr(), target.tensor_size_in_bytes()
        self.call("cuMemcpyAsync", *map(ctypes.c_size_t, words), self.stream)

    def synchronize(self):
        self.call("cuStreamSynchronize", self.stream)

    def queued_work(self):
        """Only on the emulator."""
        return self.library.count_queued_work(self.stream)

    def used_bytes(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value

    def exchange_mode(self, mode):
        value = ctypes.c_int(mode)
        self.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(value))
        return value.value

    @contextlib.contextmanager
    def capture(self, mode=GLOBAL):
        """Raises at its end if the capture was spoiled."""
        graph = Graph(self)
        self.call("cuStreamBeginCapture_v2", self.stream, mode)
        try:
            yield graph
        finally:
            self.call("cuStreamEndCapture", self.stream, ctypes.byref(graph.handle))
