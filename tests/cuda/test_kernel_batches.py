"""Many kernels are compiled in few calls of NVRTC, which changes none of them."""

import gc
import os
import re
import struct

import onnx
import pytest

from operator_cases import noise
from support import check, model_from_text, random_array, run_program

MAPS = ["Tanh", "Erf", "Neg", "Abs", "Sinh", "Round", "Exp", "Floor", "Ceil", "Relu", "Sign", "Atan"]
NODES = " ".join(f"y{name} = {name}(x)" for name in MAPS)
OUTPUTS = ", ".join(f"y{name}" for name in MAPS)
MODEL = model_from_text(f"g (float[N] x) => ({OUTPUTS}) {{ {NODES} }}")
FEED = {"x": random_array((5,))}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, and one core: with more, so few kernels would be compiled side by side instead."""
    gc.collect()
    monkeypatch.setenv("STEPPE_NVRTC_FLAGS", "-DBATCHES")
    monkeypatch.setenv("STEPPE_CACHE_DIR", str(tmp_path / "kernels"))
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield tmp_path / "kernels"
    os.sched_setaffinity(0, cores)


def load(gpu, model=MODEL):
    stats = check(model, FEED, gpu).stats()
    return stats["kernels_compiled"], stats["kernels_from_cache"]


def binary_of(source):
    """The file that holds a source's kernel, and the kernel's name in it."""
    if source.with_suffix(".cubin").exists():
        return source.with_suffix(".cubin"), re.search(r"void (\w+)\(const __grid", source.read_text())[1]
    batch, entry, _ = source.with_suffix(".link").read_text().split()
    return source.with_name(f"{batch}.cubin"), entry


def test_a_batch_serves_later_loads_and_other_models(gpu, folder):
    assert load(gpu) == (len(MAPS), 0)
    assert len(list(folder.glob("*.cubin"))) <= len(MAPS) / 2
    assert load(gpu) == (0, len(MAPS))
    assert load(gpu, model_from_text("g (float[N] x) => (y) { y = Erf(x) }")) == (0, 1)


@pytest.mark.parametrize("damaged", ["link", "batch"])
def test_only_what_a_damaged_file_held_is_compiled_again(gpu, folder, damaged):
    load(gpu)
    link, other = list(folder.glob("*.link"))[:2]
    batch, _ = binary_of(link.with_suffix(".cu"))
    members = sum(binary_of(source)[0] == batch for source in folder.glob("*.cu"))
    if damaged == "link":
        link.write_bytes(other.read_bytes())
    else:
        batch.write_bytes(batch.read_bytes()[:-1])
    assert load(gpu)[0] == (1 if damaged == "link" else members)
    assert load(gpu) == (0, len(MAPS))


def machine_code(source):
    binary, entry = binary_of(source)
    elf = binary.read_bytes()
    (table,), (count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 60)
    sections = [struct.unpack_from("<I20xQQ", elf, table + 64 * i) for i in range(count)]
    wanted = f".text.{entry}\0".encode()
    return next(elf[at : at + size] for name, at, size in sections if elf.startswith(wanted, sections[names][1] + name))


def test_the_real_nvrtc_gives_a_kernel_the_same_code_in_a_batch(tmp_path):
    text = f"""g (float[N] x, float[M,32] a) => ({OUTPUTS}, z) <float scale = {{0.1}}> {{
        {NODES}
        hidden = MatMul(a, w)
        sums = MatMul(hidden, w)
        steps = QuantizeLinear(sums, scale)
        rounded = DequantizeLinear(steps, scale)
        angles = Atan(rounded)
        sines = Sinh(angles)
        z = Asinh(sines)
    }}"""
    onnx.save(model_from_text(text, initializers={"w": noise(32, 32)}), tmp_path / "model.onnx")
    codes = {}
    for cache, most_ms in {"alone": "0", "together": ""}.items():
        command = ["compile", tmp_path / "model.onnx", "--target", "sm_90", "--cache", tmp_path / cache]
        result = run_program(*command, env={"STEPPE_NVRTC": "", "STEPPE_COMPILE_BATCH_MS": most_ms})
        assert result.returncode == 0, result.stderr
        codes[cache] = {source.name: machine_code(source) for source in (tmp_path / cache).glob("*.cu")}
    assert codes["together"] == codes["alone"]
    assert not list(tmp_path.glob("alone/*.link"))
    assert any("is_long" in link.with_suffix(".cu").read_text() for link in tmp_path.glob("together/*.link"))
