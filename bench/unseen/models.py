"""The unseen models in PyTorch, made as in `bench.heavy.models`.

Each has its published widths. All but DINOv2 have fewer layers, which keeps exporting and compiling short.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bench.heavy.models import Made, Positional, on_one_input

TOY_VOCABULARY = 2000


def on_padded_tokens(model: nn.Module, batch: int, length: int) -> Made:
    """An encoder, on sequences of which the shortest has three quarters of the length."""
    mask = (torch.arange(length) < torch.linspace(length, length * 0.75, batch)[:, None]).long()
    feed = {"input_ids": torch.randint(5, TOY_VOCABULARY, (batch, length)), "attention_mask": mask}

    def call(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask).last_hidden_state

    return Positional(model, call), feed, {name: {0: "batch", 1: "length"} for name in feed}


def modernbert_long(toy: bool) -> Made:
    """ModernBERT-base. Every third layer sees all the tokens, and the others a window of 129."""
    from transformers import ModernBertConfig, ModernBertModel

    model = ModernBertModel(ModernBertConfig(num_hidden_layers=2 if toy else 9, attn_implementation="sdpa"))
    return on_padded_tokens(model, 2, 160 if toy else 4096)


def dinov2_518(toy: bool) -> Made:
    """DINOv2-base, on 1,370 tokens."""
    from transformers import Dinov2Config, Dinov2Model

    side = 56 if toy else 518
    model = Dinov2Model(Dinov2Config(image_size=side, patch_size=14, num_hidden_layers=1 if toy else 12))
    return on_one_input(model, (2 if toy else 8, 3, side, side), lambda m, x: m(x).last_hidden_state)


def dit_xl(toy: bool) -> Made:
    """DiT-XL/2 for pictures of 512 pixels: 1,024 tokens, and heads of 72."""
    from diffusers import DiTTransformer2DModel

    batch, side = (2, 8) if toy else (8, 64)
    model = DiTTransformer2DModel(out_channels=8, num_layers=1 if toy else 8, sample_size=side)
    feed = {
        "latents": torch.randn(batch, 4, side, side),
        "timestep": torch.full((batch,), 500),
        "label": torch.randint(1000, (batch,)),
    }
    return Positional(model, lambda m, *inputs: m(*inputs).sample), feed, {name: {0: "batch"} for name in feed}


def t5_large_encoder(toy: bool) -> Made:
    """T5 1.1's, with a gated GELU and a relative bias."""
    from transformers import T5Config, T5EncoderModel

    config = T5Config(
        vocab_size=TOY_VOCABULARY if toy else 32128,
        d_model=1024,
        d_ff=2816,
        num_heads=16,
        num_layers=2 if toy else 8,
        feed_forward_proj="gated-gelu",
    )
    return on_padded_tokens(T5EncoderModel(config), *((2, 16) if toy else (16, 512)))


def beit_large(toy: bool) -> Made:
    """BEiT-large for pictures of 384 pixels: 577 tokens, and a relative bias in each layer."""
    from transformers import BeitConfig, BeitModel

    side = 64 if toy else 384
    config = BeitConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_attention_heads=16,
        num_hidden_layers=1 if toy else 8,
        image_size=side,
        use_relative_position_bias=True,
    )
    model = BeitModel(config)
    for name, table in model.named_parameters():
        if "relative_position_bias" in name:  # They start as zeros.
            nn.init.normal_(table)
    return on_one_input(model, (2 if toy else 16, 3, side, side), lambda m, x: m(x).last_hidden_state)


def wav2vec2_large(toy: bool) -> Made:
    """XLS-R's encoder for speech, on 15 seconds of samples: 749 tokens."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    config = Wav2Vec2Config(
        hidden_size=1024,
        intermediate_size=4096,
        num_attention_heads=16,
        num_hidden_layers=1 if toy else 8,
        conv_bias=True,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )
    return on_one_input(Wav2Vec2Model(config), (2, 4000) if toy else (8, 240_000), lambda m, x: m(x).last_hidden_state)


def llama_prefill(toy: bool) -> Made:
    """Llama 3.2 3B's layers, with grouped heads of 128. It returns the last token's logits and the key-value cache."""
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=768 if toy else 3072,
        intermediate_size=1024 if toy else 8192,
        num_hidden_layers=1 if toy else 4,
        num_attention_heads=6 if toy else 24,
        num_key_value_heads=2 if toy else 8,
        vocab_size=TOY_VOCABULARY if toy else 32000,
        tie_word_embeddings=True,
    )
    shape = 1, 16 if toy else 4096
    feed = {"input_ids": torch.randint(5, TOY_VOCABULARY, shape), "attention_mask": torch.ones(shape, dtype=torch.long)}

    def call(model: nn.Module, ids: Any, mask: Any) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        out = model(input_ids=ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
        return out.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    return Positional(LlamaForCausalLM(config), call), feed, {name: {0: "batch", 1: "length"} for name in feed}


MODELS: dict[str, Callable[[bool], Made]] = {
    make.__name__: make
    for make in (modernbert_long, dinov2_518, dit_xl, t5_large_encoder, beit_large, wav2vec2_large, llama_prefill)
}
