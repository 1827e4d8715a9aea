"""Measures `resnet50` in Triton Inference Server, beside Steppe's own throughput with bound tensors at batch 32.

The server batches dynamically, up to 32 pictures. The clients name pictures in CUDA shared memory, or with --device cpu
in the system's. They take the answers over HTTP, and check each. The target is 80% of Steppe's own throughput.
"""

import argparse
import asyncio
import base64
import ctypes
import json
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context, shared_memory
from pathlib import Path

import numpy as np

import steppe
from bench import driver, models, record, tritonserver, zoo
from bench.harness import PRECISIONS, command_line, open_session, positive, steady
from bench.tritonserver import Server

BATCH = 32
LEAST_SHARE = 0.8
MODEL = "resnet50"
REGION = "pictures"
TOLERANCE = 1e-2  # Of the largest output. Another batch size may take other tiles, which round differently.
CONFIG = """backend: "steppe"
max_batch_size: {batch}
dynamic_batching {{ max_queue_delay_microseconds: 2000 }}
instance_group {{ count: {instances} kind: {kind} }}
parameters {{ key: "precision" value {{ string_value: "{precision}" }} }}
"""


@dataclass(frozen=True)
class Client:
    """One connection, which repeats one request."""

    request: bytes
    expected: np.ndarray


def make_client(name: str, pictures: np.ndarray, expected: np.ndarray, first: int, rows: int) -> Client:
    each = pictures[0].nbytes
    place = {"region": REGION, "offset": first * each, "byte_size": rows * each}
    tensor = {"name": name, "datatype": "FP32", "shape": [rows, *pictures.shape[1:]]}
    parameters = {f"shared_memory_{key}": value for key, value in place.items()}
    body = json.dumps({"inputs": [tensor | {"parameters": parameters}], "parameters": {"binary_data_output": True}})
    head = f"POST /v2/models/{MODEL}/infer HTTP/1.1\r\nHost: {tritonserver.HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    return Client((head + body).encode(), expected[first : first + rows].ravel())


# The requests are ready-made bytes, since tritonclient would take longer over each than the GPU does.
async def repeat(client: Client, port: int, start: float, end: float) -> tuple[int, int]:
    """The answers that came between the two times, and how many of all its answers were wrong."""
    reader, writer = await asyncio.open_connection(tritonserver.HOST, port)
    answers, wrong, allowed = 0, 0, TOLERANCE * np.abs(client.expected).max()
    while time.monotonic() < end:
        writer.write(client.request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"\ncontent-length: (\d+)", head.lower())[0]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(body.decode())
        answers += start <= time.monotonic() < end
        answer = np.frombuffer(body[-client.expected.nbytes :], client.expected.dtype)
        wrong += not np.abs(answer - client.expected).max() <= allowed
    writer.close()
    return answers, wrong


def drive(port: int, start: float, end: float, clients: list[Client]) -> list[tuple[int, int]]:
    async def together() -> list[tuple[int, int]]:
        return await asyncio.gather(*(repeat(client, port, start, end) for client in clients))

    return asyncio.run(together())


@contextmanager
def shared(server: Server, pictures: np.ndarray, device: str) -> Iterator[None]:
    """Registers a copy of the pictures as a region of shared memory."""
    route = f"/v2/{'cuda' if device == 'cuda' else 'system'}sharedmemory/region/{REGION}"
    if device == "cuda":
        address, handle, size = ctypes.c_uint64(), ctypes.create_string_buffer(64), ctypes.c_size_t(pictures.nbytes)
        driver.Driver()
        driver.call("cuMemAlloc_v2", ctypes.byref(address), size)
        driver.call("cuMemcpyHtoD_v2", address, ctypes.c_void_p(pictures.ctypes.data), size)
        driver.call("cuCtxSynchronize")
        driver.call("cuIpcGetMemHandle", handle, address)
        region = {"raw_handle": {"b64": base64.b64encode(handle.raw).decode()}, "device_id": 0}
        frees = [partial(driver.call, "cuMemFree_v2", address)]
    else:
        memory = shared_memory.SharedMemory(create=True, size=pictures.nbytes)
        np.ndarray(pictures.shape, pictures.dtype, memory.buf)[:] = pictures
        region, frees = {"key": f"/{memory.name}", "offset": 0}, [partial(memory.close), partial(memory.unlink)]
    try:
        server.call(f"{route}/register", region | {"byte_size": pictures.nbytes})
        yield
        server.call(f"{route}/unregister", {})
    finally:
        for free in frees:
            free()


def run_alone(folder: Path, device: str, precision: str, feed: zoo.Feed) -> tuple[float, np.ndarray]:
    """Steppe's own pictures a second, and its answers."""
    session = open_session(folder, device, precision)
    (expected,), binding = session.run(None, feed), session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, steppe.OrtValue.ortvalue_from_numpy(array, device))
    binding.bind_ortvalue_output(
        session.get_outputs()[0].name, steppe.OrtValue.ortvalue_from_numpy(expected.copy(), device)
    )
    return BATCH / steady(partial(session.run_with_iobinding, binding), 500) * 1e3, expected


def measure(
    args: argparse.Namespace, server: Server, config: Path, recorder: record.Recorder, pool: ProcessPoolExecutor
) -> bool:
    ((name, pictures),) = zoo.inputs(args.models / MODEL / "b32").items()
    kind, passed = "KIND_GPU gpus: 0" if args.device == "cuda" else "KIND_CPU", True
    with shared(server, pictures, args.device):
        for precision in args.precisions:
            own, expected = run_alone(args.models / MODEL, args.device, precision, {name: pictures})
            best = dict.fromkeys(args.rows, 0.0)
            for instances, rows in product(args.instances, args.rows):
                config.write_text(CONFIG.format(batch=BATCH, instances=instances, kind=kind, precision=precision))
                server.call(f"/v2/repository/models/{MODEL}/load", {})
                # A batch for each instance, and two that are on their way.
                firsts = range(0, (instances + 2) * BATCH, rows)
                clients = [make_client(name, pictures, expected, first % BATCH, rows) for first in firsts]
                shares = [clients[index :: args.processes] for index in range(args.processes)]
                start = time.monotonic() + args.seconds / 2
                counts = np.array(
                    [
                        one
                        for share in pool.map(partial(drive, server.port, start, start + args.seconds), shares)
                        for one in share
                    ]
                )
                answers, wrong = map(int, counts.sum(0))
                (totals,) = server.call(f"/v2/models/{MODEL}/stats")["model_stats"]
                server.call(f"/v2/repository/models/{MODEL}/unload", {})
                rate = answers * rows / args.seconds
                figures = {"Clients": len(clients), "Mean batch": totals["inference_count"] / totals["execution_count"]}
                figures |= {"Pictures/s": rate, "Steppe's own": own, "Share": rate / own, "Wrong answers": wrong}
                recorder.add_measure(
                    f"{MODEL} {precision}, instances: {instances}, pictures a request: {rows}", figures
                )
                best[rows], passed = max(best[rows], rate), passed and wrong == 0
            passed &= min(best.values()) >= LEAST_SHARE * own
    return passed


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    parser.add_argument("--instances", nargs="+", type=positive, default=[1, 2, 3], metavar="COUNT")
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[1, 8], choices=[1, 2, 4, 8, 16, 32], help="in a request"
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="of each figure, after half as long to warm up")
    parser.add_argument("--processes", type=positive, default=max(zoo.cores() // 3, 1), help="for the clients")
    parser.add_argument("--server", type=Path, default=tritonserver.PROGRAM, help="the program tritonserver")
    parser.add_argument("--backends", type=Path, default=Path("build/backends"))
    models.add_option(parser)
    record.add_options(parser)
    args = parser.parse_args(arguments)
    if not args.server.is_file():
        parser.error(f"there is no program {args.server}. ./dev triton installs it")
    if not args.seconds > 0:
        parser.error("--seconds must be above 0")
    recorder = record.start(parser, suite, args.device, args)
    models.need_workloads(parser, args.models, [MODEL])
    with tempfile.TemporaryDirectory() as repository, ProcessPoolExecutor(args.processes, get_context("spawn")) as pool:
        list(pool.map(partial(drive, 0, 0, 0), [[]] * args.processes))  # They start now, and not while timed.
        (folder := Path(repository, MODEL)).mkdir()
        (folder / "1").symlink_to((args.models / MODEL).resolve())
        with tritonserver.serving(args.server, args.backends.resolve(), Path(repository)) as server:
            return int(not measure(args, server, folder / "config.pbtxt", recorder, pool))
