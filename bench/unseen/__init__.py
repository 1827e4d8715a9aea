"""More large transformers, most of them held out from tuning. They are exported as the heavy models are."""

# The keys of `models.MODELS`, for code that does not import PyTorch.
NAMES = ["modernbert_long", "dinov2_518", "dit_xl", "t5_large_encoder", "beit_large", "wav2vec2_large", "llama_prefill"]
