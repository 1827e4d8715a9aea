"""Names, mapped files and renames on Windows."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import steppe
from steppe import errors
from support import PROGRAM, assert_close, model_from_text, open_session, raises, random_array, run_program

# No code page holds all of these.
NAME = "żółw 模型 🐎"
X, WEIGHT = random_array(400), random_array(400, seed=1)


def addition(shape="400"):
    return model_from_text(f"g (float[{shape}] x) => (float[] y) {{ y = Add(x, w) }}", initializers={"w": WEIGHT})


@pytest.fixture
def folder(tmp_path):
    """It holds model.onnx and x.npy."""
    onnx.save(addition(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", X)
    return tmp_path


def test_every_path_may_hold_any_letter(tmp_path):
    folder = tmp_path / NAME
    folder.mkdir()
    model = addition()
    weight = model.graph.initializer[0]
    (folder / f"{NAME}.data").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, f"{NAME}.data")
    weight.ClearField("raw_data")
    path = folder / f"{NAME}.onnx"
    path.write_bytes(model.SerializeToString())
    np.savez_compressed(folder / f"{NAME}.npz", x=X)

    assert_close(open_session(path).run(None, {"x": X}), [X + WEIGHT])
    inputs = ["--device", "cpu", "--input", f"x={folder / NAME}.npz"]
    assert str(folder / "y.npy") in run_program("run", path, *inputs, "--output", folder).stdout
    assert_close([np.load(folder / "y.npy")], [X + WEIGHT])
    for profile in (folder / f"{NAME}.json.gz", folder / f"{NAME}.json.xz"):
        assert run_program("profile", path, *inputs, "--output", profile).returncode == 0
        assert NAME in run_program("report", profile).stdout
    assert f'cannot read "{NAME}"' in run_program("info", NAME).stderr


def test_the_cache_lies_in_the_users_local_data(folder):
    variables = {"STEPPE_CACHE_DIR": "", "LOCALAPPDATA": str(folder / NAME)}
    finished = run_program("compile", "model.onnx", "--target", "sm_89", cwd=folder, env=variables)
    assert finished.returncode == 0, finished.stderr
    assert list((folder / NAME / "steppe/kernels").glob("*.cubin"))


@pytest.mark.parametrize("location", [rb"..\w", rb"C:\w", b"C:w", rb"\w", rb"\\.\NUL", b"\xff\xfe"])
def test_external_data_stays_in_the_models_folder(location, tmp_path):
    model = addition()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "@" * len(location))
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString().replace(b"@" * len(location), location))
    with raises(errors.InvalidGraph, "external data must be inside the model's folder"):
        open_session(tmp_path / "model.onnx")


def test_a_mapped_file_that_is_overwritten_is_noticed(folder):
    path = folder / "model.onnx"
    onnx.save(addition(shape=""), path)  # Each rank needs a plan, which reads the weight again.
    os.utime(path, (1e9, 1e9))
    session = open_session(path)
    assert_close(session.run(None, {"x": X}), [X + WEIGHT])
    with path.open("r+b") as file:
        file.write(b"\x08")
    with raises(errors.NoSuchFile, "was rewritten after it was opened"):
        session.run(None, {"x": X[None]})


def test_the_file_is_free_once_its_session_has_ended(folder):
    session = open_session(folder / "model.onnx")
    session.run(None, {"x": X})
    del session
    (folder / "model.onnx").write_bytes(b"")
    assert (folder / "model.onnx").stat().st_size == 0


def test_a_rename_waits_for_a_brief_reader_and_reports_a_lasting_one(folder):
    output = folder / "out.onnx"
    output.write_bytes(b"old")
    with output.open("rb") as reader:
        with raises(errors.NoSuchFile, "cannot write"):
            steppe.write_shapes(folder / "model.onnx", output)
        assert (reader.read(), sorted(os.listdir(folder))) == (b"old", ["model.onnx", "out.onnx", "x.npy"])
        threading.Timer(0.1, reader.close).start()
        steppe.write_shapes(folder / "model.onnx", output)
    assert onnx.load(output).graph.node[0].op_type == "Add"


def test_processes_fill_one_cache_together(folder):
    command = "compile model.onnx --target sm_89 --cache cache".split()
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: run_program(*command, cwd=folder).stderr, range(4))) == [""] * 4
    assert {file.suffix for file in (folder / "cache").iterdir()} - {".link"} == {".cu", ".cubin"}


def test_outputs_get_files_that_windows_tells_apart(folder):
    text = "g (float[400] x) => (aux, y, Y) { aux = Neg(x)  y = Abs(x)  Y = Relu(x) }"
    onnx.save(model_from_text(text), folder / "model.onnx")
    run_program(*"run model.onnx --device cpu --input x.npy --output out".split(), cwd=folder)
    assert_close([np.load(folder / f"out/{stem}.npy") for stem in ("_aux", "y", "Y_2")], [-X, abs(X), X.clip(0)])


def test_a_device_is_written_to_and_a_pipe_is_read(folder):
    assert run_program("shapes", "model.onnx", "-o", "NUL", cwd=folder).returncode == 0
    assert sorted(os.listdir(folder)) == ["model.onnx", "x.npy"]

    import _winapi

    name = rf"\\.\pipe\steppe-test-{os.getpid()}"
    pipe = _winapi.CreateNamedPipe(name, _winapi.PIPE_ACCESS_DUPLEX, 0, 1, 1 << 16, 1 << 16, 0, 0)
    with subprocess.Popen([PROGRAM, "info", name], stdout=subprocess.PIPE) as program:
        _winapi.ConnectNamedPipe(pipe)
        _winapi.WriteFile(pipe, addition().SerializeToString())
        _winapi.CloseHandle(pipe)
        assert b"Outputs" in program.stdout.read()


def test_output_has_the_same_line_ends_as_on_linux(folder):
    for command in ("explain model.onnx --device cpu --json", "--help", "info absent.onnx"):
        finished = subprocess.run([PROGRAM, *command.split()], cwd=folder, capture_output=True, check=False)
        printed = finished.stdout + finished.stderr
        assert (b"\n" in printed, b"\r" in printed) == (True, False)
