"""A process that holds one object, so that a crash or a hang costs one result and not the run."""

import pkgutil
import signal
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any


class WorkerError(Exception):
    """The work raised an exception, crashed its process or ran out of time."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends its workers.
    held = None
    while True:
        try:
            creates, name, arguments = connection.recv()
        except EOFError:
            return
        try:
            if creates:
                held = None  # Its memory is free before the next object needs any.
                held, result = pkgutil.resolve_name(name)(*arguments), None
            else:
                result = getattr(held, name)(*arguments)
            connection.send((result, None))
        except Exception as error:
            connection.send((None, describe(error)))


class Worker:
    """Code is named by a string, so the parent never spends seconds importing PyTorch."""

    def __init__(self) -> None:
        context = get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def create(self, seconds: float, factory: str, *arguments: object) -> None:
        """Calls `factory`, a name such as "package.module:Class", and holds its result."""
        self.request(seconds, (True, factory, arguments))

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        """Calls a method of the held object."""
        return self.request(seconds, (False, method, arguments))

    def request(self, seconds: float, message: object) -> Any:
        try:
            self.connection.send(message)
            if not self.connection.poll(seconds):
                self.close()
                raise WorkerError(f"timed out after {seconds:g} s")
            result, error = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(10)
            status = self.process.exitcode or 0
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise WorkerError(f"crashed with {cause}") from None
        if error:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        """Kills the process, since an orderly exit can hang after a fault on the GPU."""
        self.process.kill()
        self.process.join(10)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
