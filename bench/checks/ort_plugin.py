"""Runs the workloads through Steppe's plugin in the installed ONNX Runtime, and checks the answers.

Steppe must take every node. The answers are held to the accuracy table of bench/README.md, against ONNX Runtime's CPU
provider. --time adds the milliseconds of a call through the plugin, and of one to Steppe itself.
"""

import argparse
from functools import partial

import onnxruntime

import steppe
from bench import agree, zoo
from bench.harness import PRECISIONS, command_line, steady
from bench.workloads import recipes
from steppe import ort_plugin


def through_plugin(model: bytes, device: str, precision: str) -> onnxruntime.InferenceSession:
    options = ort_plugin.session_options(device=device, precision=precision)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(model, options)


def check(name: str, args: argparse.Namespace) -> bool:
    model = recipes.load(name).SerializeToString()
    reference = zoo.reference_session(model, threads=zoo.cores())
    names = [value.name for value in reference.get_inputs()]
    feeds = {case: dict(zip(names, make(), strict=True)) for case, make in recipes.CASES[name].items()}
    if args.small:
        feeds = dict([min(feeds.items(), key=lambda case: sum(array.size for array in case[1].values()))])
    answers = {case: reference.run(None, feed) for case, feed in feeds.items()}
    del reference
    passed = True
    for precision in args.precision:
        sessions = [through_plugin(model, args.device, precision)]
        if args.time:
            provider = f"{args.device.upper()}ExecutionProvider"
            sessions.append(steppe.InferenceSession(model, providers=[provider], precision=precision))
        for case, feed in feeds.items():
            times = [f"{steady(partial(one.run, None, feed)):.2f}" for one in sessions if args.time]
            off = agree.distance(name, precision, sessions[0].run(None, feed), answers[case])
            limit = agree.allowed(name, precision)
            passed &= off <= limit
            remarks = (f"; {' ms against '.join(times)} ms" if times else "") + ("" if off <= limit else " FAILED")
            print(f"{name}/{case} {precision}: off by {off:.2g}, allowed {limit:.2g}{remarks}", flush=True)
    return passed


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("names", nargs="*", metavar="name", help=f"default: all of {', '.join(recipes.CASES)}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", nargs="+", default=["fp32"], choices=PRECISIONS)
    parser.add_argument("--small", action="store_true", help="only each workload's smallest case")
    parser.add_argument("--time", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in args.names if name not in recipes.CASES]:
        parser.error(f"unknown workload: {', '.join(unknown)}")
    outcomes = []
    for name in args.names or recipes.CASES:
        try:
            outcomes.append(check(name, args))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            print(f"{name}: FAILED: {error}", flush=True)
            outcomes.append(False)
    print(f"ONNX Runtime {onnxruntime.__version__}: {outcomes.count(True)} passed, {outcomes.count(False)} failed")
    return int(not all(outcomes))
