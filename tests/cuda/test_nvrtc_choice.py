"""Steppe takes an NVRTC that serves the chip, or says which to install. Copies of the emulator pose as old versions."""

import ctypes
import re
import shutil

import onnx
import pytest

from support import PROGRAM, ROOT, model_from_text, run_program

EMULATOR = ROOT / "build" / "tests" / "libsteppe_host_gpu.so"
MODEL = model_from_text("g (float[N] x) => (float[N] y) { y = Neg(x) }")


@pytest.fixture(autouse=True)
def _work_in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPPE_CUDA_DRIVER", str(EMULATOR))
    monkeypatch.setenv("STEPPE_CACHE_DIR", "cache")
    onnx.save(MODEL, "model.onnx")


def install(version, folder):
    folder.mkdir(parents=True)
    library = folder / f"libnvrtc.so.{version}"
    shutil.copy(EMULATOR, library)
    library.with_suffix("").symlink_to(library)
    return library


@pytest.mark.parametrize(
    ("version", "chip", "driver", "advice"),
    [
        (
            "12.0",
            "sm_90",
            "12040",
            "NVRTC 12.3 or later. Install that with `pip install --upgrade nvidia-cuda-nvrtc-cu12`",
        ),
        ("12.2", "sm_75", "13000", "NVRTC 12.3 or later. Install that with `pip install --upgrade nvidia-cuda-nvrtc`"),
        (
            "12.8",
            "sm_103",
            "12090",
            "NVRTC 12.9 or later. Install that with `pip install --upgrade nvidia-cuda-nvrtc-cu12`",
        ),
        ("12.8", "sm_121", "13000", "NVRTC 12.9 or later. Install that with `pip install --upgrade nvidia-cuda-nvrtc`"),
        ("12.9", "sm_110", "12090", "NVRTC 13.0 or later, and so a driver for CUDA 13"),
    ],
)
def test_an_nvrtc_that_cannot_serve_is_named_with_the_one_to_install(version, chip, driver, advice, tmp_path):
    library = install(version, tmp_path / "old")
    machine = {"STEPPE_NVRTC": str(library), "STEPPE_HOST_GPU": chip, "STEPPE_HOST_DRIVER": driver}
    commands = [["compile", "--target", chip]]
    if chip not in ("sm_110", "sm_121"):  # The emulator has no such cards.
        commands.append(["bench", "--device", "cuda"])
    for command in commands:
        result = run_program(*command, "model.onnx", env=machine)
        assert result.returncode == 1
        assert f"for {chip}: $STEPPE_NVRTC names {version} ({library}). It takes {advice}" in result.stderr
    assert not (tmp_path / "cache").exists()


def test_an_nvrtc_that_is_too_new_for_the_driver_is_named(tmp_path):
    machine = {"STEPPE_NVRTC": str(install("13.0", tmp_path / "new")), "STEPPE_HOST_DRIVER": "12080"}
    result = run_program("bench", "model.onnx", "--device", "cuda", env=machine | {"STEPPE_HOST_GPU": "sm_90"})
    assert "its driver, for CUDA 12.8, cannot load the code of NVRTC 13.0" in result.stderr


@pytest.mark.parametrize(
    ("from_pip", "chip", "chosen"), [("12.1", "sm_90", "12.9"), ("12.8", "sm_90", "12.8"), ("12.8", "sm_103", "12.9")]
)
def test_the_search_passes_over_an_nvrtc_that_cannot_serve(from_pip, chip, chosen, tmp_path):
    libraries = {
        from_pip: install(from_pip, tmp_path / "env/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib"),
        "12.9": install("12.9", tmp_path / "lib"),
    }
    # Away from the checkout, Steppe does not find the NVRTC of its environment.
    shutil.copy(PROGRAM.parents[1] / "libsteppe.so", tmp_path / "lib")
    machine = {
        "STEPPE_NVRTC": "",
        "STEPPE_HOST_GPU": chip,
        "STEPPE_HOST_DRIVER": "12090",
        "VIRTUAL_ENV": str(tmp_path / "env"),
        "LD_LIBRARY_PATH": f"{tmp_path / 'lib'}:{PROGRAM.parents[1] / 'lib'}",  # The second is a bundle's.
    }
    for command in (["info"], ["compile", "model.onnx", "--target", chip]):
        assert f"{chosen} ({libraries[chosen]})" in run_program(*command, env=machine).stdout
    result = run_program("check", "model.onnx", "--device", "cuda", "--shape", "5", env=machine)
    assert result.returncode == 0, result.stderr


def test_a_chip_that_only_nvrtc_knows_is_a_target():
    machine = {"STEPPE_NVRTC": str(EMULATOR)}
    result = run_program("compile", "model.onnx", "--target", "sm_990", env=machine)
    assert re.search(r"For +sm_990 in tf32.*Kernels +[1-9]\d* compiled", result.stdout, re.DOTALL), result.stderr
    for chip in ("sm_70", "sm_991"):
        result = run_program("compile", "model.onnx", "--target", chip, env=machine)
        assert re.search(rf'"{chip}" is not one of the chips sm_75, .*, sm_990', result.stderr)


def test_every_chip_of_the_real_nvrtc_is_a_target(tmp_path):
    machine = {"STEPPE_NVRTC": ""}
    nvrtc = ctypes.CDLL(re.search(r"NVRTC +[\d.]+ \((.*)\)", run_program("info", env=machine).stdout)[1])
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(known)
    chips = [f"sm_{chip}" for chip in known if chip >= 75]
    result = run_program("compile", "model.onnx", "--target", ",".join(chips), env=machine)
    assert result.returncode == 0, result.stderr
    cubins = [path.read_bytes() for path in (tmp_path / "cache").glob("*.cubin")]
    assert len(cubins) >= len(chips) >= 6
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
