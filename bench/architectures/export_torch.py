"""Exports architectures with PyTorch's two exporters, as DIR/NAME.onnx. skeleton.py takes them from there.

    python -m bench.architectures.export_torch DIR [NAME...]

Needs torch, torchvision, timm, transformers and onnxscript; the skeletons came from 2.13, 0.28, 1.0.32, 5.27 and 0.7.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

from bench.architectures.cases import CASES, decoding
from bench.harness import command_line
from bench.zoo import Arrays

Axes = dict[str, dict[int, str]]  # Name -> dynamic axes.
BATCH = {0: "batch"}
PICTURES = {0: "batch", 2: "height", 3: "width"}
TOKENS = {0: "batch", 1: "length"}


@dataclass
class Export:
    model: nn.Module
    inputs: Axes
    outputs: Sequence[str]
    call: Callable[..., Any] = lambda model, *inputs: model(*inputs)
    example: Arrays | None = None  # Instead of the first case.


class Called(nn.Module):
    def __init__(self, export: Export) -> None:
        super().__init__()
        self.model, self.call = export.model, export.call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(self.model, *inputs)


def untrained(model: nn.Module) -> nn.Module:
    """Makes the vectors differ from each other and from 0 and 1, since exporters merge or drop those that do not."""
    for name, vector in model.named_parameters():
        if vector.numel() == max(vector.shape):
            centre = 1 if name.endswith("weight") else 0.25 if "layer_scale" in name else 0
            vector.copy_(centre + torch.randint(-2, 3, vector.shape) / 16)
    return model


def vision(name: str, **options: Any) -> nn.Module:
    return untrained(torchvision.models.get_model(name, **options))


def classifier(name: str) -> Export:
    model = vision(name) if name in torchvision.models.list_models() else untrained(timm.create_model(name))
    return Export(model, {"input": BATCH}, ["logits"])


def deeplab() -> Export:
    model = vision("deeplabv3_mobilenet_v3_large", weights_backbone=None)
    return Export(model, {"input": PICTURES}, ["logits"], lambda model, x: model(x)["out"])


def raft() -> Export:
    frames: Axes = {"first": {}, "second": {}}
    return Export(vision("raft_small"), frames, ["flow"], lambda model, a, b: model(a, b, num_flow_updates=6)[-1])


def detector(name: str, **options: Any) -> Export:
    """With its own resizing, decoding and suppression."""
    model = vision(name, weights_backbone=None, num_classes=21, detections_per_img=100, **options)
    outputs = ["boxes", "labels", "scores"]
    inputs = {"image": {1: "height", 2: "width"}}
    return Export(model, inputs, outputs, lambda model, x: itemgetter(*outputs)(model([x])[0]))


def detr() -> Export:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    inputs = {"pixel_values": PICTURES, "pixel_mask": {0: "batch", 1: "height", 2: "width"}}
    return Export(model, inputs, ["logits", "pred_boxes"], lambda model, x, mask: model(x, mask)[:2])


def wav2vec2() -> Export:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Export(model, {"input_values": TOKENS}, ["logits"], lambda model, x: model(x).logits)


def deberta() -> Export:
    """DeBERTa-v3-xsmall, with half its layers."""
    config = transformers.DebertaV2Config(
        hidden_size=384,
        num_attention_heads=6,
        intermediate_size=1536,
        num_hidden_layers=6,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
    )
    inputs = {"input_ids": TOKENS, "attention_mask": TOKENS}
    return Export(untrained(transformers.DebertaV2Model(config)), inputs, ["hidden"], lambda m, *x: m(*x)[0])


def segformer() -> Export:
    model = untrained(transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150)))
    return Export(model, {"pixel_values": PICTURES}, ["logits"], lambda model, x: model(x).logits)


def whisper() -> nn.Module:
    return transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def whisper_encoder() -> Export:
    return Export(whisper().model.encoder, {"input_features": {}}, ["hidden"], lambda model, x: model(x)[0])


def whisper_decoder() -> Export:
    def call(model: nn.Module, ids: Tensor, heard: Tensor) -> Tensor:
        return model(decoder_input_ids=ids, encoder_outputs=(heard,), use_cache=False).logits

    return Export(whisper(), {"input_ids": TOKENS, "encoder_hidden_states": BATCH}, ["logits"], call)


def t5() -> Export:
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    inputs = {"input_ids": TOKENS, "attention_mask": TOKENS, "decoder_input_ids": {0: "batch", 1: "target"}}
    return Export(model, inputs, ["logits"], lambda model, *x: model(*x, use_cache=False).logits)


def cached_decoder(repository: str, layers: int, heads: int) -> Export:
    """The first `layers` layers. One graph reads a prompt and takes each step, with the names that Optimum gives."""

    def call(model: nn.Module, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> list[Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True).logits
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, num_hidden_layers=layers, dtype=torch.float32)
    entries = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    inputs = {"input_ids": TOKENS, "attention_mask": {0: "batch", 1: "total"}, "position_ids": TOKENS}
    inputs |= {f"past_key_values.{entry}": {0: "batch", 2: "past"} for entry in entries}
    outputs = ["logits", *(f"present.{entry}" for entry in entries)]
    return Export(model, inputs, outputs, call, decoding(2, 5, 7, layers, heads))


TORCHSCRIPT: dict[str, Callable[[], Export]] = {
    **{name: partial(classifier, name) for name in ("convnext_tiny", "densenet121", "swin_t", "r2plus1d_18")},
    "shufflenet_v2": partial(classifier, "shufflenet_v2_x1_0"),
    "deeplab_v3": deeplab,
    "raft_small": raft,
    "ssdlite": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "retinanet": partial(detector, "retinanet_resnet50_fpn", min_size=512, score_thresh=0.009),
    "fcos": partial(detector, "fcos_resnet50_fpn", min_size=512),
    "detr": detr,
    "wav2vec2": wav2vec2,
    "distilgpt2": partial(cached_decoder, "distilbert/distilgpt2", 6, 12),
    "deberta_v3": deberta,
}
DYNAMO: dict[str, Callable[[], Export]] = {
    **{name: partial(classifier, name) for name in ("efficientnet_b0", "mobilevit_xs")},
    "vit_small": partial(classifier, "vit_small_patch16_224"),
    "segformer_b0": segformer,
    "whisper_encoder": whisper_encoder,
    "whisper_decoder": whisper_decoder,
    "t5_small": t5,
    "smollm2": partial(cached_decoder, "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 3),
}


def write(name: str, path: Path) -> None:
    torch.manual_seed(0)
    export = (TORCHSCRIPT | DYNAMO)[name]()
    example = export.example or next(iter(CASES[name].values()))()
    if name in DYNAMO:
        options = {"dynamic_shapes": (tuple(export.inputs.values()),), "external_data": False, "verbose": False}
    else:
        options = {"dynamic_axes": export.inputs, "opset_version": 17}
    torch.onnx.export(
        Called(export).eval(),
        tuple(torch.from_numpy(array.copy()) for array in example),
        path,
        dynamo=name in DYNAMO,
        input_names=list(export.inputs),
        output_names=list(export.outputs),
        **options,
    )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"default: all of {', '.join(TORCHSCRIPT | DYNAMO)}")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for name in args.names or TORCHSCRIPT | DYNAMO:
            write(name, args.dir / f"{name}.onnx")


if __name__ == "__main__":
    main()
