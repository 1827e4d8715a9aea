"""The README's snippets run, the links lead somewhere, and the source has the layers that the docs give it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from examples import classify
from support import PROGRAM, ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("*/*/README.md")]
PAGES = [page for page in PAGES if not page.relative_to(ROOT).parts[0].startswith((".", "build"))]
# They install or build, as the run of these tests has done.
SET_UP = ("./dev ", "sudo apt-get ", "pip install ", "source .venv/")


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def commands(text):
    return "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()


def test_the_readmes_snippets_run(tmp_path):
    try:
        classify.hf_hub_download(*classify.WEIGHTS)
        classify.hf_hub_download(*classify.CLASS_NAMES)
    except OSError as error:
        pytest.skip(f"the demo's model cannot be downloaded: {error}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # As a user's machine, with its own driver and NVRTC and not the emulator.
    environment = os.environ | {"STEPPE_CUDA_DRIVER": "", "STEPPE_NVRTC": ""}
    environment["PATH"] = os.pathsep.join([str(PROGRAM.parent), os.path.dirname(sys.executable), os.environ["PATH"]])
    scripts = [["bash", "-c", line] for line in commands(README) if not line.startswith(SET_UP)]
    scripts += [[sys.executable, "-c", block] for block in blocks(README, "python")]
    assert len(scripts) >= 5
    for script in scripts:
        result = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert (result.returncode, bool(result.stdout)) == (0, True), (script[-1], result.stderr)


@pytest.mark.parametrize("page", ["README.md", "docs/building.md"])
def test_the_commands_that_install_agree_with_the_build(page):
    text = (ROOT / page).read_text()
    needed = re.findall(r"^require_package\(\w+ (\S+)\)", (ROOT / "cmake/dependencies.cmake").read_text(), re.MULTILINE)
    named = next(line for line in commands(text) if line.startswith("sudo apt-get install")).split()
    dev = (ROOT / "dev").read_text()
    assert needed and all(package in named and package in dev for package in needed)
    assert all(f"\n{command})" in dev for command in re.findall(r"\./dev (\w+)", text))
    extras = (ROOT / "pyproject.toml").read_text().partition("optional-dependencies]")[2].partition("\n[")[0]
    assert all(f"\n{extra} = " in extras for extra in re.findall(r"\[(cuda\d+)\]", text))


@pytest.mark.parametrize(("language", "compiler", "standard"), [("c", "cc", "c99"), ("cpp", "c++", "c++20")])
def test_the_snippets_in_c_and_cpp_compile(language, compiler, standard, tmp_path):
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    headers = ["c_api.h"] if language == "c" else ["device.h", "session.h"]
    source = tmp_path / f"snippets.{language}"
    source.write_text(
        "".join(f"#include <steppe/{name}>\n" for name in headers)
        + "void give_up(const char*);\nvoid snippets(float* pixels) {\n"
        + "".join(blocks((ROOT / f"docs/{language}.md").read_text(), language))
        + "(void)probabilities;\n}\n"
    )
    subprocess.run([compiler, f"-std={standard}", "-fsyntax-only", f"-I{ROOT}/include", source], check=True)


@pytest.mark.parametrize(("language", "compiler", "standard"), [("c", "cc", "c99"), ("cpp", "c++", "c++20")])
def test_the_serving_examples_compile(language, compiler, standard, tmp_path):
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    source = tmp_path / f"example.{language}"
    (example,) = blocks((ROOT / "docs/serving.md").read_text(), language)
    source.write_text(example)
    subprocess.run([compiler, f"-std={standard}", "-fsyntax-only", f"-I{ROOT}/include", source], check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((str(page.relative_to(ROOT)), path, anchor))
    assert broken == []
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README] == []


def test_includes_point_one_way():
    """A folder includes only itself and those above it in the table."""
    order = ["steppe", *re.findall(r"^\| `src/(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)]
    folders = {path.name: path for path in [ROOT / "include/steppe", *(ROOT / "src").iterdir()]}
    assert sorted(order) == sorted(folders)
    apart = {"onnx": ["passes", "plan", "cuda", "cpu"], "cuda": ["cpu"]}
    backwards = [
        (str(file.relative_to(ROOT)), used)
        for name, folder in folders.items()
        for file in folder.rglob("*.*")
        for used in re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE)
        if order.index(used) > order.index(name) or name in apart.get(used, [])
    ]
    assert backwards == []


@pytest.mark.parametrize("folder", ["ir", "passes", "plan"])
def test_the_compiler_names_no_feature_of_a_chip(folder):
    """It asks `Accelerator` instead."""
    features = "hopper|turing|ampere|blackwell|geforce|wgmma|warp|swizzle|cp.async|mma.sync|tensor.?map|row_bytes"
    pattern = re.compile(rf"{features}|cluster|compute.capabil|multiprocessor|(?<![a-z])(tma|sm_?\d\d)", re.IGNORECASE)
    files = (ROOT / "src" / folder).rglob("*.*")
    assert [(file.name, found[0]) for file in files for found in pattern.finditer(file.read_text())] == []


def test_the_driver_layer_stands_alone():
    sources = {file.name: file.read_text() for file in (ROOT / "src/cuda/driver").iterdir()}
    assert [name for name, text in sources.items() if re.search(r'#include "cuda/(runtime|jit)/', text)] == []


@pytest.mark.parametrize("folder", ["cli", "python/native"])
def test_the_front_ends_use_only_the_public_headers(folder):
    files = [*(ROOT / folder).glob("*.h"), *(ROOT / folder).glob("*.cpp")]
    allowed = {file.name for file in files} | {f"steppe/{file.name}" for file in (ROOT / "include/steppe").iterdir()}
    used = {name for file in files for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)}
    assert "steppe/session.h" in used
    assert used - allowed == set()
