"""Exports a heavy or unseen model in float16. The expected outputs are PyTorch's in float32, with the same weights."""

import warnings
from pathlib import Path

import torch

from bench import zoo
from bench.heavy.models import MODELS, Made
from bench.unseen.models import MODELS as UNSEEN_MODELS

Tensors = dict[str, torch.Tensor]

# This exporter widens a masked scaled_dot_product_attention to float32, and what follows it too. An encoder's file then
# has mismatched types.
EXPORTED_WITH_EAGER_ATTENTION = {"bert_large", "modernbert_long", "wav2vec2_large", "llama_prefill"}


def calibrate(model: torch.nn.Module, feed: Tensors) -> None:
    """Gives batch norms the statistics of their inputs, so that values stay in a half's range."""
    norms = [part for part in model.eval().modules() if isinstance(part, torch.nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
        torch.nn.init.constant_(norm.bias, 0.7)
        torch.nn.init.constant_(norm.weight, 0.5)
    if norms:
        model(*feed.values())
    model.eval()


def build(name: str, toy: bool) -> Made:
    """The seeded model in float32: on the GPU, or as a toy on the CPU."""
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = "cpu" if toy else "cuda"
    with torch.device(device):
        model, feed, axes = (MODELS | UNSEEN_MODELS)[name](toy)
    model, feed = model.to(device), {key: x.to(device) for key, x in feed.items()}
    calibrate(model, feed)
    return model, feed, axes


def in_halves(feed: Tensors) -> Tensors:
    return {name: x.half() if x.is_floating_point() else x for name, x in feed.items()}


def on_host(tensors: Tensors) -> zoo.Feed:
    return {name: x.cpu().numpy() for name, x in tensors.items()}


def write(folder: Path, toy: bool = False) -> None:
    model, feed, axes = build(folder.name, toy)
    case = folder / "x".join(map(str, next(iter(feed.values())).shape))
    outputs = {f"output{i}": y for i, y in enumerate(model.half().float()(*feed.values()))}
    zoo.write_tensors(case, "output", on_host(outputs))
    model, feed = model.half(), in_halves(feed)
    zoo.write_tensors(case, "input", on_host(feed))
    if folder.name in EXPORTED_WITH_EAGER_ATTENTION:
        model.inner.set_attn_implementation("eager")
    torch.onnx.export(
        model,
        tuple(feed.values()),
        str(folder / "model.onnx"),
        dynamo=False,
        opset_version=18,
        input_names=list(feed),
        output_names=list(outputs),
        dynamic_axes=axes,
    )


def write_toy(folder: Path) -> None:
    write(folder, toy=True)


def for_torch(case: Path, precision: str) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    """The model and inputs that PyTorch is timed on. They are halves, as in the file, whatever the precision."""
    model, feed, _ = build(case.parent.name, toy=False)
    model = model.half()
    if any(isinstance(part, torch.nn.Conv2d) and part.kernel_size[0] == 3 for part in model.modules()):
        model = model.to(memory_format=torch.channels_last)
    return model, list(in_halves(feed).values())
