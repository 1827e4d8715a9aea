"""The heavy models in PyTorch. Each maker gives a module, its inputs and their dynamic axes.

With `toy`, a maker gives a small model of the same structure. Each imports its own library, which takes seconds.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

Made = tuple[nn.Module, dict[str, torch.Tensor], dict[str, dict[int, str]]]


class Positional(nn.Module):
    """Takes tensors by position and returns a tuple of them, as the exporter needs."""

    def __init__(self, inner: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.call(self.inner, *inputs)
        return result if isinstance(result, tuple) else (result,)


def on_one_input(model: nn.Module, shape: tuple[int, ...], call: Callable[..., Any] = lambda m, x: m(x)) -> Made:
    return Positional(model, call), {"x": torch.randn(shape)}, {"x": {0: "batch"}}


def from_timm(name: str, batch: int, toy: bool, **toy_sizes: Any) -> Made:
    import timm

    model = timm.create_model(name, **(toy_sizes if toy else {}))
    return on_one_input(model, (2 if toy else batch, 3, 224, 224))


def bert_large(toy: bool) -> Made:
    from transformers import BertConfig, BertModel

    layers, batch, length = (1, 2, 16) if toy else (24, 16, 512)
    config = BertConfig(hidden_size=1024, num_hidden_layers=layers, num_attention_heads=16, intermediate_size=4096)
    model = BertModel(config, add_pooling_layer=False)
    mask = (torch.arange(length) < torch.linspace(length, length * 0.75, batch)[:, None]).long()
    feed = {"input_ids": torch.randint(5, 20000, (batch, length)), "attention_mask": mask}

    def call(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    return Positional(model, call), feed, {name: {0: "batch", 1: "length"} for name in feed}


def whisper_encoder(toy: bool) -> Made:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=768,
        encoder_layers=1 if toy else 12,
        encoder_attention_heads=12,
        encoder_ffn_dim=3072,
        attn_implementation="sdpa",
    )
    return on_one_input(WhisperEncoder(config), (1 if toy else 8, 80, 3000), lambda m, x: m(x).last_hidden_state)


def qwen(new: int, past: int, toy: bool) -> Made:
    """Qwen2.5-0.5B, which takes and returns its key-value cache, on `new` tokens after `past` ones."""
    from transformers import DynamicCache, Qwen2Config, Qwen2ForCausalLM

    config = Qwen2Config(
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=1 if toy else 24,
        num_attention_heads=14,
        num_key_value_heads=2,
        vocab_size=2000 if toy else 151936,
        tie_word_embeddings=True,
    )
    if toy:
        new, past = min(new, 8), min(past, 8)
    shape = 1, config.num_key_value_heads, past, config.hidden_size // config.num_attention_heads
    cached = {f"past{i}": torch.randn(shape) for i in range(2 * config.num_hidden_layers)}
    feed = {
        "input_ids": torch.randint(5, 2000, (1, new)),
        "attention_mask": torch.ones(1, past + new, dtype=torch.long),
        "position_ids": torch.arange(past, past + new).repeat(1, 1),
    }
    axes = {
        "input_ids": {0: "batch", 1: "new"},
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": {0: "batch", 1: "new"},
    }
    axes |= {name: {0: "batch", 2: "past"} for name in cached}

    def call(model: nn.Module, ids: Any, mask: Any, positions: Any, *pasts: Any) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer in range(len(pasts) // 2):
            keys, values = pasts[2 * layer], pasts[2 * layer + 1]
            cache.update(keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        out = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        return out.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    return Positional(Qwen2ForCausalLM(config), call), feed | cached, axes


def diffusion_unet(toy: bool) -> Made:
    """Stable Diffusion 1.5's."""
    from diffusers import UNet2DConditionModel

    sizes = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1} if toy else {}
    side = 16 if toy else 64
    feed = {"sample": torch.randn(2, 4, side, side), "timestep": torch.tensor([500.0]), "text": torch.randn(2, 77, 768)}
    model = Positional(UNet2DConditionModel(cross_attention_dim=768, **sizes), lambda m, *inputs: m(*inputs).sample)
    return model, feed, {"sample": {0: "batch", 2: "height", 3: "width"}, "text": {0: "batch"}}


def vae_decoder(toy: bool) -> Made:
    """Stable Diffusion 1.5's."""
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (32,) * 4 if toy else (128, 256, 512, 512), 2)
    return on_one_input(model, (1, 4, 8, 8) if toy else (1, 4, 64, 64))


def unet3d(toy: bool) -> Made:
    """In nnU-Net's style: instance norms, strided convolutions down and transposed ones up."""
    widths = (8, 16) if toy else (32, 64, 128, 256, 320)

    def layers(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.Conv3d(before, after, 3, stride, 1), nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU()]

    def block(before: int, after: int, stride: int) -> nn.Module:
        return nn.Sequential(*layers(before, after, stride), *layers(after, after, 1))

    upward = list(pairwise(widths))[::-1]
    parts = {
        "down": nn.ModuleList(block(a, b, 1 if a == 1 else 2) for a, b in pairwise((1, *widths))),
        "up": nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in upward),
        "mix": nn.ModuleList(block(2 * narrow, narrow, 1) for narrow, _ in upward),
        "head": nn.Conv3d(widths[0], 4, 1),
    }

    def call(model: Any, x: torch.Tensor) -> torch.Tensor:
        skips = [x := down(x) for down in model["down"]][:-1]
        for up, mix in zip(model["up"], model["mix"], strict=False):
            x = mix(torch.cat([up(x), skips.pop()], 1))
        return model["head"](x)

    side = 16 if toy else 128
    return on_one_input(nn.ModuleDict(parts).to(memory_format=torch.channels_last_3d), (1, 1, side, side, side), call)


def vocoder(toy: bool) -> Made:
    """HiFi-GAN."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(initializer_range=0.03, normalize_before=False))
    return on_one_input(model, (2, 8, 80) if toy else (8, 800, 80))


MODELS: dict[str, Callable[[bool], Made]] = {
    "resnet50_b256": partial(from_timm, "resnet50", 256),
    "efficientnet_b0_b128": partial(from_timm, "efficientnet_b0", 128),
    "convnext_base": partial(from_timm, "convnext_base", 64, depths=(1, 1, 1, 1)),
    "vit_base": partial(from_timm, "vit_base_patch16_224", 64, depth=1),
    "bert_large": bert_large,
    "whisper_small_encoder": whisper_encoder,
    "qwen_prefill": partial(qwen, 2048, 16),
    "qwen_decode": partial(qwen, 1, 2048),
    "diffusion_unet": diffusion_unet,
    "vae_decoder": vae_decoder,
    "unet3d": unet3d,
    "vocoder": vocoder,
}
