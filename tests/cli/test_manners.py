"""How Steppe behaves towards a person: help, suggestions, colour and progress."""

import contextlib
import os
import re
import shlex
import subprocess
import sys

import onnx
import pytest

from steppe import errors
from support import PROGRAM, ROOT, model_from_text, open_session, raises, random_array, run_program

MODEL = model_from_text(
    """g (float[N] image, float[N] attention_mask, float scale) => (float[N] logits) <float scale = {1}> {
        m = Mul(image, attention_mask)  logits = Mul(m, scale) }"""
)
BENCH = "bench model.onnx --device cpu --shape image=4 --seconds 0.15"


@pytest.fixture(autouse=True)
def _work_in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    onnx.save(MODEL, "model.onnx")


def on_a_terminal(*command):
    """What the command prints on standard error, when that is a terminal."""
    screen, line = os.openpty()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=line), open(screen, "rb", buffering=0) as reader:
        os.close(line)
        shown = b""
        with contextlib.suppress(OSError):  # This is how a terminal says that its last writer has gone.
            while chunk := reader.read(4096):
                shown += chunk
    return shown.decode()


def left_on_the_line(shown):
    line = ""
    for stroke in re.sub(r"\x1b\[[\d;]*m", "", shown).split("\r"):
        line = stroke + line[len(stroke) :]
    return line.strip()


def subcommands():
    listing = run_program("--help").stdout.partition("Subcommands:\n")[2].partition("\n\n")[0]
    return re.findall(r"^  (\w+)", listing, re.MULTILINE)


def test_every_help_has_examples_that_parse():
    os.remove("model.onnx")
    overview = run_program("--help").stdout
    assert len(subcommands()) >= 10
    for name in subcommands():
        examples = re.findall(rf"^  steppe ({name} .*)", run_program(name, "--help").stdout, re.MULTILINE)
        assert examples[0] in overview
        for example in examples:
            # This one reads no file, so it is the driver that is missing.
            missing, env = ("driver", {"STEPPE_CUDA_DRIVER": "absent"}) if name == "calibrate" else ("No such file", {})
            result = run_program(*shlex.split(example), env=env)
            assert (result.returncode, missing in result.stderr) == (1, True), example


def test_the_reference_has_every_flag_and_exit_status():
    page = (ROOT / "docs/command-line.md").read_text()
    for name in subcommands():
        assert f"`{name}`" in page
        for flag in re.findall(r"^  (?:-\w,)?(--[\w-]+)", run_program(name, "--help").stdout, re.MULTILINE):
            assert re.search(rf"{flag}[ `]", page), (name, flag)
    statuses = re.findall(r"^  (\d)  ", run_program("--help").stdout, re.MULTILINE)
    assert statuses == re.findall(r"^\| (\d) \|", page, re.MULTILINE) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("command", "status", "ending"),
    [
        ("bnech model.onnx", 2, 'there is no subcommand "bnech". Did you mean "bench"?'),
        ("fly", 2, 'there is no subcommand "fly"'),
        ("--verison", 2, 'steppe has no flag "--verison". Did you mean "--version"?'),
        ("bench --precison fp16 model.onnx", 2, 'bench has no flag "--precison". Did you mean "--precision"?'),
        ("bench model.onnx --keep_fp32=a", 2, 'Did you mean "--keep-fp32"?'),
        ("bench model.onnx --fast", 2, 'bench has no flag "--fast"'),
        ("extract model.onnx -o part.onnx --node a", 2, 'Did you mean "--nodes"?'),
        ("--device cpu bench model.onnx", 2, "--device belongs after the subcommand"),
        ("bench model.onnx --shape imgae=4", 1, 'Did you mean "image"?'),
        ("run model.onnx --input Attention-Mask=a.npy", 1, 'Did you mean "attention_mask"?'),
        ("run model.onnx --input pixels=a.npy", 1, 'it has "image", "attention_mask"'),
    ],
)
def test_a_slip_gets_a_suggestion_and_a_wild_guess_gets_none(command, status, ending):
    result = run_program(*command.split())
    assert result.returncode == status
    assert result.stderr.splitlines()[0].endswith(ending)


@pytest.mark.parametrize(
    ("output", "name", "meant"),
    [
        ("logits", "images", "image"),
        ("logits", "scael", "scale"),
        ("logits", "attention", "attention_mask"),
        ("logit", "scale", "logits"),
    ],
)
def test_python_suggests_names_too(output, name, meant):
    feed = {"image": random_array((2,)), "attention_mask": random_array((2,)), name: random_array(())}
    with raises(errors.InvalidArgument, f'Did you mean "{meant}"?'):
        open_session(MODEL).run([output], feed)


@pytest.mark.parametrize(
    ("command", "label"),
    [
        (BENCH, "Timing calls with copies"),
        ("profile model.onnx --device cpu --shape image=4", "Profiling"),
        ("compile model.onnx --target sm_89 --cache cache-{}", "Compiling "),
    ],
)
@pytest.mark.posix("a pseudo-terminal")
def test_progress_shows_on_a_terminal_and_never_in_a_pipe(command, label):
    shown = on_a_terminal(PROGRAM, *command.format(1).split())
    assert re.search(rf"\r{label}.* \[.*\] +\d+%", shown)
    assert left_on_the_line(shown) == ""
    piped = run_program(*command.format(2).split())
    assert (piped.returncode, piped.stderr) == (0, "")
    assert "\x1b" not in piped.stdout


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.posix("a pseudo-terminal")
def test_python_shows_compiling_unless_told_not_to(wanted):
    script = "import steppe\n" + ("" if wanted else "steppe.show_progress(False)\n")
    script += "steppe.compile_kernels('model.onnx', target='sm_89', cache_dir='cache')"
    shown = on_a_terminal(sys.executable, "-c", script)
    assert ("Compiling" in shown, left_on_the_line(shown)) == (wanted, "")


@pytest.mark.parametrize("command", [BENCH, "info missing.onnx"])
@pytest.mark.posix("a pseudo-terminal")
def test_colour_is_for_terminals_that_want_it(command, monkeypatch):
    assert "\x1b[" in on_a_terminal(PROGRAM, *command.split())
    assert "\x1b" not in run_program(*command.split()).stderr
    for variable, value in [("NO_COLOR", "1"), ("TERM", "dumb")]:
        with monkeypatch.context() as changed:
            changed.setenv(variable, value)
            assert "\x1b" not in on_a_terminal(PROGRAM, *command.split())
