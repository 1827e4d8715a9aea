"""Models in int8 and fp8, beside their float files."""

# Each is a workload or a heavy model, and its form.
NAMES = "resnet50_qdq bert_base_qdq vit_base_fp8 bert_large_fp8 bert_base_dynamic resnet18_dynamic".split()
