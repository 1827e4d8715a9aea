"""Runs an unchanged Python program with Steppe in place of ONNX Runtime."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import runpy
import sys
from pathlib import Path

from . import _stand_in, _stand_in_package

_EXAMPLES = """examples:
  python -m steppe.as_onnxruntime detect.py picture.jpg
  python -m steppe.as_onnxruntime --device cuda --precision fp16 -m my_server --port 8000
  python -m steppe.as_onnxruntime --profile profiles detect.py picture.jpg
"""


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m steppe.as_onnxruntime",
        usage="%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description=__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--device", type=_device, help="cpu, cuda or cuda:N, whatever providers the program asks for")
    parser.add_argument(
        "--precision", choices=["tf32", "fp32", "fp16", "bf16", "auto"], help="for every model; by default tf32"
    )
    parser.add_argument("--profile", metavar="DIR", help="write a profile of each session here, for `steppe report`")
    parser.add_argument("--quiet", action="store_true", help="do not say where each model runs, or its profile is")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _module_exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        # A parent package that exists may itself fail to import something, which is the program's own error.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return False


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if not options.program:
        parser.error("name a script, or a module after -m")
    target = options.program[0]

    if options.profile is not None:
        try:
            os.makedirs(options.profile, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {options.profile!r} for --profile: {error.strerror}")

    settings = {
        _stand_in.PROFILE: options.profile and os.path.abspath(options.profile),
        _stand_in.DEVICE: options.device,
        _stand_in.PRECISION: options.precision,
        _stand_in.QUIET: "1" if options.quiet else None,
    }
    os.environ.update({name: value for name, value in settings.items() if value})
    # Children read PYTHONPATH, except those of multiprocessing, which copy sys.path.
    folder = str(_stand_in_package.FOLDER)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    has_own_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    sys.path.insert(1 if has_own_folder else 0, folder)
    _stand_in_package.load()

    sys.argv[:] = options.program
    if options.is_module:
        if target.startswith(".") or not _module_exists(target):
            parser.error(f"there is no module {target!r}")
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(target):
            parser.error(f"there is no script {target!r}")
        if has_own_folder:
            sys.path[0] = str(Path(target).resolve().parent)
        runpy.run_path(os.path.abspath(target), run_name="__main__")


if __name__ == "__main__":
    main()
