"""Embeds sentences with the ONNX back end of sentence-transformers: FOLDER DEVICE."""

import json
import sys

from sentence_transformers import SentenceTransformer

folder, device = sys.argv[1:]
provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
model = SentenceTransformer(folder, backend="onnx", device=device, model_kwargs={"provider": provider})
sentences = ["The grass reaches the horizon.", "A plain with no trees", "Gate 42"]
print(json.dumps(model.encode(sentences, batch_size=2, normalize_embeddings=True).tolist()))
