"""ONNX Runtime's descriptions of devices and their memory."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from . import _native, errors
from ._providers import parse_device


class OrtDeviceVendorId(enum.IntEnum):
    NONE = 0
    NVIDIA = 0x10DE


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


def device_of_vendor(device_type: str, device_id: object, vendor_id: int) -> _native.Device:
    """A `vendor_id` of -1 or 0 names no vendor."""
    device = parse_device(device_type, device_id)
    if device.is_cuda and vendor_id not in (-1, OrtDeviceVendorId.NONE, OrtDeviceVendorId.NVIDIA):
        raise errors.InvalidArgument(f"vendor_id is {vendor_id!r}, but Steppe's GPUs are NVIDIA's, which is 4318")
    return device


class OrtDevice:
    """Made by `OrtDevice.make("cuda", 0)`, or as `OrtDevice(OrtDevice.cuda(), OrtDevice.default_memory(), 0)`."""

    def __init__(self, device_type: int, memory_type: int, /, *numbers: int) -> None:
        """`numbers` is the device's, which its vendor's may precede."""
        if device_type not in (self.cpu(), self.cuda()) or memory_type != self.default_memory():
            raise errors.InvalidArgument(
                f"the device has type {device_type!r} and memory type {memory_type!r}, but must be OrtDevice.cpu() or "
                "OrtDevice.cuda() with OrtDevice.default_memory()"
            )
        if len(numbers) not in (1, 2):
            raise errors.InvalidArgument("OrtDevice takes a type, a memory type, an optional vendor and a device_id")
        kind = "cuda" if device_type == self.cuda() else "cpu"
        self._device = device_of_vendor(kind, numbers[-1], numbers[0] if len(numbers) == 2 else -1)

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        device = device_of_vendor(ort_device_name, device_id, vendor_id)
        return cls(cls.cuda() if device.is_cuda else cls.cpu(), cls.default_memory(), device.index)

    @staticmethod
    def cpu() -> int:
        return 0

    @staticmethod
    def cuda() -> int:
        return 1

    gpu = cuda

    @staticmethod
    def default_memory() -> int:
        return 0

    def device_id(self) -> int:
        return self._device.index

    def device_type(self) -> int:
        return self.cuda() if self._device.is_cuda else self.cpu()

    def vendor_id(self) -> int:
        return OrtDeviceVendorId.NVIDIA if self._device.is_cuda else OrtDeviceVendorId.NONE

    def mem_type(self) -> int:
        return self.default_memory()

    # ONNX Runtime has two classes of this name, one inside the other. This serves as both.
    device_vendor_id = vendor_id
    device_mem_type = mem_type

    def _get_c_device(self) -> OrtDevice:
        return self

    def _name(self) -> str:
        return "cuda" if self._device.is_cuda else "cpu"


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Names a kind of memory, such as "Cpu" or "Cuda". Steppe has one allocator for each device."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Has no effect: Steppe sizes its own arenas."""

    def __init__(self, *settings: object) -> None:
        self.settings = settings


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Has no effect: sessions share no allocator."""
