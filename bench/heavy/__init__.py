"""Twelve models at the sizes that servers run. Exporting them needs torch, timm, transformers and diffusers."""

# The keys of `models.MODELS`, for code that does not import PyTorch.
NAMES = """resnet50_b256 efficientnet_b0_b128 convnext_base vit_base bert_large whisper_small_encoder qwen_prefill
    qwen_decode diffusion_unet vae_decoder unet3d vocoder""".split()
