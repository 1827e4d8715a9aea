"""Checks a wheel that is installed, with an extra, in this interpreter's environment: its size, its libraries and its
types, that it runs, and that it compiles with the extra's NVRTC."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

import steppe

MAX_BYTES = 25_000_000
# What the manylinux standard lets a wheel expect of the system.
SYSTEM_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|mvec|pthread|rt|stdc\+\+|z))\.so")
MODEL = """<ir_version: 10, opset_import: ["" : 21]>
           gram (float[N, 3] x) => (float[N, N] y) { t = Transpose(x)  y = MatMul(x, t) }"""


def outside_libraries() -> list[str]:
    listing = subprocess.check_output(["ldd", Path(steppe.__file__).with_name("steppe")], text=True)
    found = re.findall(r"(\S+) => (.+)", listing)
    return [name for name, path in found if not path.startswith(sys.prefix) and not SYSTEM_LIBRARIES.search(name)]


def run_both_ways(folder: Path) -> None:
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
    np.testing.assert_array_equal(steppe.InferenceSession(folder / "model.onnx").run(None, {"x": x})[0], x @ x.T)

    np.save(folder / "x.npy", x)
    command = [f"{sys.prefix}/bin/steppe", "run", "model.onnx", "--input", "x=x.npy", "--output", "outputs"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    np.testing.assert_array_equal(np.load(folder / "outputs/y.npy"), x @ x.T)


def compile_with_the_extra(folder: Path) -> None:
    command = [f"{sys.prefix}/bin/steppe", "compile", "model.onnx", "--target", "sm_89", "--cache", "kernels"]
    report = subprocess.check_output(command, cwd=folder, text=True)
    if not re.search(rf"NVRTC .*\({re.escape(str(Path(sys.prefix).resolve()))}/", report):
        sys.exit(f"the program took an NVRTC from outside its environment:\n{report}")
    if steppe.compile_kernels(folder / "model.onnx", target="sm_89", cache_dir=folder / "kernels")["kernels_compiled"]:
        sys.exit("the package and the program do not share their kernels")


def main(wheel: Path) -> None:
    size = wheel.stat().st_size
    if size >= MAX_BYTES:
        sys.exit(f"{wheel.name} has {size} bytes, and must have fewer than {MAX_BYTES}")
    if outside := outside_libraries():
        sys.exit(f"{wheel.name} needs libraries that it does not carry: {', '.join(outside)}")
    for name in ("py.typed", "_native.pyi"):
        if not Path(steppe.__file__).with_name(name).exists():
            sys.exit(f"{wheel.name} lacks {name}")
    with tempfile.TemporaryDirectory() as folder:
        run_both_ways(Path(folder))
        compile_with_the_extra(Path(folder))
    print(f"{wheel.name}: {size / 1e6:.1f} MB; the package and the program run in a clean environment")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
