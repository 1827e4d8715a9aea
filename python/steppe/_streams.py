"""The caller's CUDA streams, and the runs that are queued on them."""

from __future__ import annotations

from typing import Any

from . import _native, errors

# CUDA's legacy default stream, which it also calls 0. DLPack has only this number for it.
DEFAULT_STREAM = 1


def stream_number(stream: Any) -> int:
    """The handle of a stream of PyTorch, CuPy or the like, or of one that is given as a number."""
    number = stream
    if not isinstance(stream, int):
        number = getattr(stream, "cuda_stream", None)
        if number is None:
            number = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else getattr(stream, "ptr", None)
    if type(number) is not int or not 0 <= number < 2**64:
        raise errors.InvalidArgument(
            f"stream is {stream!r}, but must be a CUDA stream of PyTorch or CuPy, or the address of one"
        )
    return number or DEFAULT_STREAM


class RunHandle:
    """The end of an enqueued run. Dropping it neither waits for the run nor stops it."""

    __slots__ = ("_native", "_stream")

    def __init__(self, native: _native.RunHandle, stream: int) -> None:
        self._native = native
        self._stream = stream

    def is_done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._native.is_done()

    def wait(self) -> None:
        """Waits for the run, and raises its error if it had one. Releases the GIL meanwhile.

        For a captured run it does not wait, and raises an error of the replays that have ended since the last call.
        """
        self._native.wait(None)
