"""The profile of a program's own runs, which `SessionOptions.enable_profiling` asks for."""

from __future__ import annotations

import itertools
import multiprocessing.util
import os
import sys
import time
import warnings
import weakref

from . import _native, errors

# As in ONNX Runtime. A full profile takes about 40 MB of memory.
MOST_EVENTS = 1_000_000

_numbers = itertools.count(1)


def _write(profiler: _native.Profiler, path: str, announces: bool) -> bool:
    profile = profiler.finish()
    if profile is None:
        return False
    profile.save(path)
    if announces:
        print(f"steppe: wrote the profile {_native.quote(path)}", file=sys.stderr)
    return True


def _write_unasked(process: int, profiler: _native.Profiler, path: str, announces: bool) -> None:
    if os.getpid() != process:
        return
    try:
        _write(profiler, path, announces)
    except errors.SteppeError as error:
        print(f"steppe: a profile is lost: {error}", file=sys.stderr)


def profile_path(prefix: str | os.PathLike[str]) -> str:
    """A name that no other session of any process takes, in a folder that exists."""
    start = f"{os.fspath(prefix)}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    path = os.path.abspath(f"{start}_{os.getpid()}_{next(_numbers)}.json")
    folder = os.path.dirname(path)
    if "\0" in path or not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
        raise errors.NoSuchFile(
            f"cannot write the profile {_native.quote(path)}: its folder must exist and be writable"
        )
    return path


class Recording:
    """Writes its file at `end`, or else when it is freed or its process exits."""

    def __init__(self, profiler: _native.Profiler, path: str, announces: bool) -> None:
        self.profiler = profiler
        self.start_ns = time.time_ns()
        self._arguments = (profiler, path, announces)
        # A forked worker of multiprocessing runs only the second as it exits, and a spawned one may forget the second.
        # A profiler gives its profile once.
        weakref.finalize(self, _write_unasked, os.getpid(), *self._arguments)
        multiprocessing.util.Finalize(self, _write_unasked, (os.getpid(), *self._arguments), exitpriority=0)

    def end(self) -> str:
        """Returns the file's path, or "" if there was no run."""
        if _write(*self._arguments):
            return self._arguments[1]
        warnings.warn("the session has not run, so it has no profile to write", stacklevel=3)
        return ""
