"""Packs the official onnxruntime-gpu wheel for a Hopper machine, at a fifth of its size.

The GPU code for every chip but sm_90 is blanked, and so are the mixture-of-experts kernels, which no
workload reaches (one that did would fail loudly). To unpack, with the parts in one folder:

    mkdir -p /tmp/ort && cat ort.part* | tar -xJ -C /tmp/ort      # then PYTHONPATH=/tmp/ort

Needs pip, readelf, tar, xz and the `zstandard` package.
"""

import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import zstandard

from bench.harness import command_line

FATBIN_MAGIC = 0xBA55ED50
UNUSED_KERNELS = re.compile(rb"GroupProblemShape|MoeFCGemm")
PART = "55M"


def section(library: Path, name: str) -> range:
    table = subprocess.check_output(["readelf", "-SW", library], text=True)
    offset, size = (int(field, 16) for field in re.findall(rf" {name}\s+\w+\s+\w+ (\w+) (\w+)", table)[0])
    return range(offset, offset + size)


def is_unused(compressed: bytes) -> bool:
    return bool(UNUSED_KERNELS.search(zstandard.ZstdDecompressor().stream_reader(compressed).read(20_000)))


def keep_one_chip(library: Path, keep: int) -> None:
    """Zeroes the other payloads in place: the driver reads only their headers."""
    image, fatbins = bytearray(library.read_bytes()), section(library, ".nv_fatbin")
    at = fatbins.start
    while at + 16 <= fatbins.stop:
        magic, _, header, size = struct.unpack_from("<IHHQ", image, at)
        if magic != FATBIN_MAGIC:
            at += 8
            continue
        at, end = at + header, at + header + size
        while at < end:
            _, header, size = struct.unpack_from("<IIQ", image, at)
            chip, at = struct.unpack_from("<I", image, at + 28)[0], at + header
            if chip != keep or (size > 100_000 and is_unused(bytes(image[at : at + size]))):
                image[at : at + size] = bytes(size)
            at += size
    library.write_bytes(image)


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    parser.add_argument("folder", type=Path, help="where to write the parts")
    parser.add_argument("--version", default="1.32.0")
    parser.add_argument("--python", default="3.12", help="the version on the machine that will run it")
    options = parser.parse_args(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        site, archive = Path(scratch, "site"), Path(scratch, "ort.tar.xz")
        wheel = ["--only-binary=:all:", f"--python-version={options.python}", "--platform=manylinux_2_28_x86_64"]
        download = ["download", "-q", "--no-deps", *wheel, "-d", scratch, f"onnxruntime-gpu=={options.version}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        zipfile.ZipFile(next(Path(scratch).glob("*.whl"))).extractall(site)
        keep_one_chip(site / "onnxruntime/capi/libonnxruntime_providers_cuda.so", 90)
        tar = ["tar", "-I", "xz -2 -T0", "-cSf", str(archive), "--exclude=libonnxruntime.so*", "-C", str(site), "."]
        subprocess.run(tar, check=True)
        subprocess.run(["split", "-db", PART, "-a1", archive, options.folder / "ort.part"], check=True)
    return 0
