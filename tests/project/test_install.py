"""The examples in C and C++ build against an installed copy of Steppe, and against the archive that CPack makes."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import steppe
from support import ROOT, model_from_text

BUILD = ROOT / "build"
MISSING = [tool for tool in ("cmake", "cpack", "cc", "pkg-config") if shutil.which(tool) is None]
pytestmark = [
    pytest.mark.skipif(not (BUILD / "cmake_install.cmake").exists(), reason="there is no build tree to install from"),
    pytest.mark.skipif(bool(MISSING), reason=f"not installed: {MISSING}"),
]


def call(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"} | variables
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def libraries_of(program):
    return {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (\S+)", call("ldd", program))}


def check_example(program, prefix):
    model = program.with_name("model.onnx")
    onnx.save(model_from_text("g (float[N,3] x) => (float[N,N] y) { t = Transpose(x)  y = MatMul(x, t) }"), model)
    assert call(program, model, 2, 3, STEPPE_CUDA_DRIVER="none") == "y: 5 14 14 50\n"
    assert libraries_of(program)["libsteppe.so"].is_relative_to(prefix)
    wrong = subprocess.run([program, model, "2", "4"], capture_output=True, text=True, check=False)
    assert (wrong.returncode, "has extent 4 on axis 1, but must have 3" in wrong.stderr) == (1, True)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after the install, so nothing in it may hold its path."""
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_find_package_builds_the_example(language, prefix, tmp_path):
    call("cmake", "-S", ROOT / "examples" / language, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", tmp_path)
    check_example(tmp_path / "run_model", prefix)


def test_the_installed_headers_need_no_others(prefix, tmp_path):
    headers = sorted(path.name for path in (ROOT / "include/steppe").iterdir())
    reference = (ROOT / "docs/cpp.md").read_text()
    assert [name for name in headers if f"`steppe/{name}`" not in reference] == []
    (tmp_path / "all.cpp").write_text("".join(f"#include <steppe/{name}>\n" for name in headers))
    used = call("c++", "-std=c++20", "-M", f"-I{prefix}/include", tmp_path / "all.cpp")
    assert not re.search("/(fmt|nlohmann|protozero|oneapi)/|cuda|xxhash", used.replace(str(tmp_path), ""))


def test_the_archive_carries_its_libraries_and_serves_pkg_config(tmp_path):
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (archive,) = tmp_path.glob("*.tar.gz")
    call("tar", "-xf", archive, "-C", tmp_path)
    prefix = tmp_path / archive.name.removesuffix(".tar.gz")
    assert steppe.__version__ in call(prefix / "bin/steppe", "--version")

    search = str(next(prefix.rglob("pkgconfig")))
    flags = call("pkg-config", "--cflags", "--libs", "steppe", PKG_CONFIG_PATH=search).split()
    folder = call("pkg-config", "--variable=libdir", "steppe", PKG_CONFIG_PATH=search).strip()
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    program = tmp_path / "run_model"
    call("cc", *strict, ROOT / "examples/c/run_model.c", *flags, f"-Wl,-rpath,{folder}", "-o", program)
    check_example(program, prefix)
    for each in (program, prefix / "bin/steppe", *Path(folder).glob("*.so")):
        outside = [name for name, path in libraries_of(each).items() if not path.is_relative_to(prefix)]
        assert [
            name for name in outside if not re.match(r"lib(c|dl|gcc_s|m|mvec|pthread|rt|stdc\+\+|z)\.so", name)
        ] == []


def test_one_message_names_every_missing_library(tmp_path):
    nowhere = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}"]
    nowhere += [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "PACKAGE")]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, f"-DPython_EXECUTABLE={sys.executable}", *nowhere]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "sudo apt-get install libcli11-dev libfmt-dev liblzma-dev libprotozero-dev" in result.stderr
