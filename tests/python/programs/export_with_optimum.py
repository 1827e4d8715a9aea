"""Exports a model of the Hugging Face Hub with Optimum: KIND NAME SIZE FOLDER.

A SIZE of "tiny" keeps the architecture and the tokenizer, with a few random weights that an emulated GPU can run.
"merged" is the same with one decoder, which an If divides into the first step and the rest, as the Hub's files have it.
"""

import sys
import tempfile

import torch
import transformers
from optimum import onnxruntime as optimum

KINDS = {
    "features": (
        transformers.AutoModel,
        optimum.ORTModelForFeatureExtraction,
        {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "causal": (
        transformers.AutoModelForCausalLM,
        optimum.ORTModelForCausalLM,
        {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5},
    ),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        optimum.ORTModelForSeq2SeqLM,
        {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 1}
        | {"tie_word_embeddings": False},
    ),
    "speech": (
        transformers.AutoModelForSpeechSeq2Seq,
        optimum.ORTModelForSpeechSeq2Seq,
        {"d_model": 16, "init_std": 0.5}
        | {
            f"{part}_{key}": value
            for part in ("encoder", "decoder")
            for key, value in [("layers", 1), ("attention_heads", 1), ("ffn_dim", 32)]
        },
    ),
}

kind, name, size, folder = sys.argv[1:]
original, exported, tiny_settings = KINDS[kind]
with tempfile.TemporaryDirectory() as scratch:
    processor = transformers.AutoProcessor.from_pretrained(name)
    if size != "trained":
        torch.manual_seed(0)
        model = original.from_config(transformers.AutoConfig.from_pretrained(name, **tiny_settings))
        if kind == "speech":
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)
    options = {"use_merged": True} if size == "merged" else {}
    exported.from_pretrained(name if size == "trained" else scratch, export=True, **options).save_pretrained(folder)
    processor.save_pretrained(folder)
