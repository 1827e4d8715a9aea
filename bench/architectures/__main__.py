"""Writes the architectures with inputs and ONNX Runtime's CPU answers, in the model zoo's layout. It needs no network.

    python -m bench.architectures OUT_DIR [NAME...] [--fp16] [--originals DIR]

bench.check and bench.scoreboard then take OUT_DIR as they take the workloads.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import onnx

from bench import zoo
from bench.architectures.cases import CASES, SKELETONS, feeds
from bench.harness import command_line
from bench.inflate import write_fp16
from bench.workloads import recipes


def write(folder: Path, originals: Path | None, fp16: bool) -> Path:
    """Writes the model that the folder is named after, and its cases."""
    name = folder.name
    model = onnx.load(originals / f"{name}.onnx") if originals else recipes.load(name, SKELETONS)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    reference = zoo.reference_session(folder / "model.onnx")
    for case, feed in feeds(name, model).items():
        zoo.write_tensors(folder / case, "input", feed)
        zoo.write_expected(folder / case, reference)
    if fp16:
        write_fp16(folder)
    return folder


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--fp16", action="store_true", help="write model_fp16.onnx too, which only ONNX Runtime needs")
    parser.add_argument("--originals", type=Path, help="take the exporters' files from here, with their own weights")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in CASES]:
        parser.error(f"unknown architecture: {', '.join(unknown)}")
    folders = [args.out_dir / name for name in args.names or CASES]
    with ProcessPoolExecutor(zoo.cores()) as pool:
        for folder in pool.map(partial(write, originals=args.originals, fp16=args.fp16), folders):
            print(folder, flush=True)


if __name__ == "__main__":
    main()
