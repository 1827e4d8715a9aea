"""Holds Steppe to the accuracy table on random input shapes, against ONNX Runtime's CPU provider.

An engine is the CPU back end, or the GPU in a precision. Each reference answer is computed once, a
shape to a core, and serves every engine.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

from bench import agree, models, zoo
from bench.harness import PRECISIONS, command_line, open_session
from bench.workloads.shapes import FAMILIES, Shape


def precision_of(engine: str) -> str:
    return "fp32" if engine == "cpu" else engine


def distances(folder: Path, engines: list[str], shapes: list[Shape]) -> dict[str, list[float]]:
    """For each engine, how far it is from the reference on each shape."""
    with ThreadPoolExecutor(zoo.cores()) as pool:
        loading = pool.submit(zoo.reference_session, folder / "model.onnx", 1)
        sessions = [open_session(folder, "cpu" if e == "cpu" else "cuda", precision_of(e)) for e in engines]
        reference, turn = loading.result(), Lock()

        def compare(shape: Shape) -> list[float]:
            feed = FAMILIES[folder.name].feed(*shape)
            with turn:
                answers = [session.run(None, feed) for session in sessions]
            expected = reference.run(None, feed)
            return [agree.relative_error(got, expected) for got in answers]

        rows = list(pool.map(compare, shapes))
    return {engine: [row[index] for row in rows] for index, engine in enumerate(engines)}


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    models.add_option(parser)
    parser.add_argument("names", nargs="*", default=list(FAMILIES))
    parser.add_argument("--engines", nargs="+", default=PRECISIONS, choices=["cpu", *PRECISIONS])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args(arguments)
    if unknown := set(args.names) - set(FAMILIES):
        parser.error(f"cannot run {', '.join(unknown)}: choose from {', '.join(FAMILIES)}")
    models.need_workloads(parser, args.models, args.names)

    failed = False
    for name in args.names:
        shapes = FAMILIES[name].draw(args.count, args.seed)
        singles, odd = sum(batch == 1 for batch, _ in shapes), sum(length % 2 for _, length in shapes)
        print(f"{name}: {len(shapes)} shapes, {singles} of batch 1, {odd} of odd length", flush=True)
        for engine, errors in distances(args.models / name, args.engines, shapes).items():
            limit = agree.allowed(name, precision_of(engine))
            worst, where = max(zip(errors, shapes, strict=True))
            wrong = [shape for error, shape in zip(errors, shapes, strict=True) if error > limit]
            failed |= bool(wrong)
            verdict = f"WRONG on {len(wrong)}, such as {wrong[:6]}" if wrong else "all right"
            print(f"{name} {engine}: worst {worst:.2g} at {where}, allowed {limit:.2g}: {verdict}", flush=True)
    return int(failed)
