"""The zip archives that `.npz` files are: each layout that NumPy writes, and damaged ones."""

import io
import struct
import zipfile

import numpy as np
import onnx
import pytest

from support import assert_close, model_from_text, random_array, run_program

X = random_array((40, 3))
# The offsets of fields in an entry of the central directory.
FLAGS, METHOD, PACKED_SIZE, SIZE, OFFSET = 8, 10, 20, 24, 42


def archive(save=np.savez, **others):
    buffer = io.BytesIO()
    save(buffer, x=X, **others)
    return buffer.getvalue()


def with_field(content, offset, layout, value):
    changed = bytearray(content)
    struct.pack_into(layout, changed, content.index(b"PK\1\2") + offset, value)
    return bytes(changed)


def run_on(content, folder):
    onnx.save(model_from_text("g (float[40,3] x) => (float[40,3] y) { y = Neg(x) }"), folder / "model.onnx")
    (folder / "x.npz").write_bytes(content)
    return run_program("run", "model.onnx", "--device", "cpu", "--input", "x.npz", "--output", "out", cwd=folder)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("zip64", [False, True])
def test_an_archive_is_read(save, zip64, tmp_path, monkeypatch):
    if zip64:
        # Every size and offset then takes the form that it has beyond 2 GiB.
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    content = archive(save, notes=np.array("text"))
    assert (b"PK\6\6" in content) == zip64
    done = run_on(content, tmp_path)
    assert done.returncode == 0, done.stderr
    assert_close([np.load(tmp_path / "out/y.npy")], [-X])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (archive()[:-10], "it is cut off"),
        (archive(w=X).replace(b"w.npy", b"x.npy"), 'member "x.npy": it appears twice'),
        (with_field(archive(), FLAGS, "<H", 1), "it is encrypted"),
        (with_field(archive(), METHOD, "<H", 12), "it has compression method 12, but must be stored or deflated"),
        (with_field(archive(), SIZE, "<I", 10**9), "cannot hold 1000000000"),
        (with_field(archive(np.savez_compressed), SIZE, "<I", 10**9), "cannot hold 1000000000"),
        (with_field(archive(np.savez_compressed), SIZE, "<I", 100), "damaged"),
        (with_field(archive(np.savez_compressed), SIZE, "<I", 1000), "damaged"),
        (with_field(archive(), PACKED_SIZE, "<I", 10**9), "it overlaps other members, or passes the archive's end"),
        (with_field(archive(), OFFSET, "<I", 10**9), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_named(content, message, tmp_path):
    done = run_on(content, tmp_path)
    assert done.returncode > 0
    assert '"x.npz"' in done.stderr
    assert message in done.stderr
