"""Starts Triton Inference Server with Steppe's backend. It listens for HTTP on loopback, and for nothing else."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.record import ROOT

HOST = "127.0.0.1"
PROGRAM = ROOT / "build-triton/pytriton/tritonserver/bin/tritonserver"  # Where ./dev triton puts it.
SECONDS_TO_START = 120


@dataclass(frozen=True)
class Server:
    port: int
    log: Path

    def call(self, route: str, body: object = None) -> Any:
        """Gets the route, or posts the body to it, and returns the answer's JSON."""
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=SECONDS_TO_START)) as connection:
            connection.request(*(("GET", route) if body is None else ("POST", route, json.dumps(body))))
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise RuntimeError(f"{route} gave {response.status}: {text}")
        return json.loads(text or "null")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(program: Path, backends: Path, repository: Path, *options: str) -> Iterator[Server]:
    """The server starts with no model loaded, and must end cleanly. A failure prints its log."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        server = Server(free_port(), Path(log.name))
        command = [str(program), f"--backend-directory={backends}", f"--model-repository={repository}"]
        command += [f"--http-address={HOST}", f"--http-port={server.port}", "--model-control-mode=explicit"]
        command += [f"--allow-{other}=false" for other in ("grpc", "metrics", "sagemaker", "vertex-ai")]
        with subprocess.Popen([*command, *options], stdout=log, stderr=log) as process:
            try:
                wait_until_live(server, process)
                yield server
                process.terminate()
                if process.wait(SECONDS_TO_START):
                    raise RuntimeError(f"tritonserver ended with {process.returncode}")
            except Exception:
                print(server.log.read_text(errors="replace"), file=sys.stderr)
                raise
            finally:
                process.kill()


def wait_until_live(server: Server, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError):
            server.call("/v2/health/live")
            return
        time.sleep(0.05)
    raise RuntimeError("tritonserver did not start")
