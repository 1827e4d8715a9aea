"""Compiled kernels are kept on disk, and no state of that folder makes a load fail or an answer wrong."""

import gc
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import steppe
from steppe import errors
from support import assert_close, check, model_from_text, open_session, raises, random_array, run_program

pytestmark = pytest.mark.parametrize("device", ["cuda"])

MODEL = model_from_text(
    "g (float[N,8] x, float[M] z) => (float[N,8] y, float[M] w) { y = Softmax<axis=1>(x) w = Tanh(z) }"
)
FEED = {"x": random_array((3, 8)), "z": random_array((5,))}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache. Kernels that a live session holds are never looked for, so these get options of their own."""
    gc.collect()
    monkeypatch.setenv("STEPPE_NVRTC_FLAGS", "-lineinfo")
    monkeypatch.setenv("STEPPE_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def load(device):
    """Checks a new session's answers, and returns how many kernels it compiled and how many it found."""
    stats = check(MODEL, FEED, device).stats()
    return stats["kernels_compiled"], stats["kernels_from_cache"]


def entries(folder):
    return sorted(folder.glob("*.cubin"))


def test_a_second_load_compiles_nothing(device, folder):
    compiled, found = load(device)
    assert (compiled, found) == (len(entries(folder)), 0)
    assert compiled >= 2
    assert all("__global__" in entry.with_suffix(".cu").read_text() for entry in entries(folder))
    assert load(device) == (0, compiled)


def test_live_sessions_share_their_kernels(device, folder):
    first = open_session(MODEL, device)
    shutil.rmtree(folder)
    second = open_session(MODEL, device)
    assert second.stats()["kernels_compiled"] == 0
    expected = first.run(None, FEED)
    del first
    assert_close(second.run(None, FEED), expected, rtol=0, atol=0)


def test_an_option_names_the_folder(device, folder, tmp_path):
    options = steppe.SessionOptions()
    options.cache_dir = tmp_path / "chosen" / "deeper"
    steppe.InferenceSession(MODEL.SerializeToString(), options, ["CUDAExecutionProvider"])
    assert entries(options.cache_dir)
    assert not folder.exists()


def flip_a_bit(entry, _):
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)


def replace_with(make):
    def damage(entry, _):
        entry.unlink()
        make(entry)

    return damage


DAMAGES = {
    "empty": lambda entry, _: entry.write_bytes(b""),
    "cut off": lambda entry, _: entry.write_bytes(entry.read_bytes()[:-40]),
    "zeroed": lambda entry, _: entry.write_bytes(bytes(entry.stat().st_size)),
    "one bit": flip_a_bit,
    "another kernel": lambda entry, other: shutil.copy(other, entry),
    "a pipe": replace_with(os.mkfifo),
    "a dead link": replace_with(lambda entry: entry.symlink_to("nowhere")),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_compiled_again_and_mended(device, folder, damage):
    count, _ = load(device)
    DAMAGES[damage](*entries(folder)[:2])
    assert load(device) == (1, count - 1)
    assert load(device) == (0, count)


def test_an_entry_that_cannot_be_replaced_is_compiled_each_time(device, folder):
    count, _ = load(device)
    replace_with(os.mkdir)(*entries(folder)[:2])
    assert load(device) == load(device) == (1, count - 1)
    assert not list(folder.glob(".*"))


def test_a_folder_that_cannot_be_made_costs_only_time(device, folder):
    folder.write_text("a file is in the way")
    compiled, found = load(device)
    assert (compiled > 0, found) == (True, 0)
    assert load(device) == (compiled, 0)


def test_a_read_only_folder_serves_what_it_has(device, folder):
    count, _ = load(device)
    entries(folder)[0].unlink()
    folder.chmod(0o555)
    try:
        assert load(device) == (1, count - 1)
    finally:
        folder.chmod(0o755)


def test_a_full_disk_leaves_no_partial_entry(device, folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        session = open_session(MODEL, device)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_close(session.run(["w"], FEED), [np.tanh(FEED["z"])])
    assert not list(folder.iterdir())


def test_processes_may_fill_it_at_once(device, folder, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", **FEED)
    inputs = [word for name in FEED for word in ("--input", f"{name}={tmp_path / 'feed.npz'}")]

    def call(_):
        return run_program("run", tmp_path / "model.onnx", *inputs, "--device", device, "--precision", "fp32")

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(4)))
    assert [result.returncode for result in results] == [0] * 4, [result.stderr for result in results]
    assert load(device) == (0, len(entries(folder)))
    assert not list(folder.glob(".*"))


def test_the_key_holds_the_chip_and_the_options(device, folder, monkeypatch):
    def compile_for(target):
        return steppe.explain(MODEL.SerializeToString(), target=target, compile=True)["compilations"]

    total = compile_for("sm_86") + compile_for("sm_89")
    assert len(entries(folder)) == total
    compile_for("sm_89")
    assert len(entries(folder)) == total
    monkeypatch.setenv("STEPPE_NVRTC_FLAGS", "-lineinfo -DOTHER")
    assert compile_for("sm_89") + total == len(entries(folder))


def test_a_missing_compiler_is_named(device, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    result = run_program("bench", tmp_path / "model.onnx", "--device", device, env={"STEPPE_NVRTC": tmp_path / "none"})
    assert result.returncode == 1
    assert "the NVRTC that $STEPPE_NVRTC names is unusable" in result.stderr


def test_a_switch_that_needs_a_number_says_so(device, monkeypatch):
    monkeypatch.setenv("STEPPE_CARVEOUT", "half")
    with raises(errors.InvalidArgument, '$STEPPE_CARVEOUT is "half", but must be a whole number'):
        open_session(MODEL, device)


def add_entries(folder, count, first_use):
    """Of 100 KiB each, last used a second apart. Returns their binaries, the oldest first."""
    folder.mkdir(parents=True, exist_ok=True)
    stems = [folder / f"{first_use:016x}{count - i:016x}" for i in range(count)]
    for i, stem in enumerate(stems):
        for suffix in (".cubin", ".cu"):
            stem.with_suffix(suffix).write_bytes(bytes(50 << 10))
            os.utime(stem.with_suffix(suffix), (first_use + i,) * 2)
    return [stem.with_suffix(".cubin") for stem in stems]


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("STEPPE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("STEPPE_CACHE_LIMIT_MB", "1")
    return tmp_path / "steppe" / "kernels"


def test_the_default_folder_loses_its_least_recently_used_entries(device, default_folder):
    compiled, _ = load(device)
    for file in default_folder.iterdir():
        os.utime(file, (1000, 1000))
    others = add_entries(default_folder, 20, first_use=2000)
    (default_folder / "notes.cu").write_bytes(bytes(2 << 20))
    assert load(device) == (0, compiled)
    open_session(model_from_text("g (float[N] x) => (float[N] y) { y = Erf(x) }"), device)
    kept = [entry for entry in others if entry.exists()]
    assert kept == others[-len(kept) :]
    assert all(entry.with_suffix(".cu").exists() == entry.exists() for entry in others)
    assert 800 << 10 < sum(file.stat().st_size for file in default_folder.glob("?" * 32 + ".*")) <= 1 << 20
    assert (default_folder / "notes.cu").exists()
    assert load(device) == (0, compiled)


def test_a_load_keeps_its_own_entries_while_other_processes_prune(device, default_folder, tmp_path):
    add_entries(default_folder, 40, first_use=2**32)
    onnx.save(MODEL, tmp_path / "model.onnx")
    np.savez(tmp_path / "feed.npz", **FEED)
    inputs = [f"--input={name}={tmp_path / 'feed.npz'}" for name in FEED]
    command = ["run", tmp_path / "model.onnx", *inputs, "--device", device, "--precision", "fp32"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: run_program(*command), range(3)))
    assert [result.returncode for result in results] == [0] * 3, results[0].stderr
    assert len(entries(default_folder)) < 20
    assert load(device)[0] == 0


@pytest.mark.parametrize("way", ["variable", "option", "no limit"])
def test_a_folder_that_the_user_named_is_never_pruned(device, default_folder, way, monkeypatch):
    others = add_entries(default_folder, 20, first_use=2000)
    options = steppe.SessionOptions()
    if way == "option":
        options.cache_dir = default_folder
    else:
        monkeypatch.setenv(
            *(("STEPPE_CACHE_DIR", str(default_folder)) if way == "variable" else ("STEPPE_CACHE_LIMIT_MB", "0"))
        )
    steppe.InferenceSession(MODEL.SerializeToString(), options, ["CUDAExecutionProvider"])
    assert set(others) < set(entries(default_folder))


@pytest.mark.usefixtures("default_folder")
def test_a_negative_limit_is_refused(device, monkeypatch):
    monkeypatch.setenv("STEPPE_CACHE_LIMIT_MB", "-1")
    with raises(errors.InvalidArgument, "$STEPPE_CACHE_LIMIT_MB is -1, but must be 0 for no limit, or more"):
        load(device)


@pytest.mark.usefixtures("device")
def test_a_convolution_and_a_product_share_their_wgmma_kernels(folder):
    weights = {"filters": random_array((32, 32, 1, 1)), "w": random_array((32, 32))}
    product = model_from_text("g (float[M,32] x) => (y) { y = MatMul(x, w) }", initializers=weights)
    convolution = model_from_text(
        """g (float[1,H,W,32] x) => (y) {
            planar = Transpose<perm=[0,3,1,2]>(x)
            features = Conv(planar, filters)
            y = Transpose<perm=[0,2,3,1]>(features)
        }""",
        initializers=weights,
    )
    counts = []
    for model in (product, convolution):
        steppe.compile_kernels(model.SerializeToString(), target="sm_90")
        counts.append(sum("sm90_matmul" in source.read_text() for source in folder.glob("*.cu")))
    assert counts[0] == counts[1] > 0


def test_products_into_slices_share_their_wgmma_kernels(device, folder):
    weights = {name: random_array((32, 32)) + i for i, name in enumerate("uv")}
    text = "g (float[M,32] x) => (y) { a = MatMul(x, u) b = MatMul(a, v) y = Concat<axis=1>(b, a) }"
    model = model_from_text(text, initializers=weights)
    steppe.compile_kernels(model.SerializeToString(), target="sm_90")
    sources = [source.read_text() for source in folder.glob("*.cu")]
    assert len({source.split("extern")[0] for source in sources if "sm90_matmul" in source}) == 1
    check(model, {"x": random_array((5, 32))}, device)
