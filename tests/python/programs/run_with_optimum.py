"""Runs an exported model with Optimum, without and then with IO binding: KIND FOLDER DEVICE."""

import json
import sys

import numpy as np
import transformers
from optimum import onnxruntime as optimum

SENTENCES = ["translate English to German: The grass reaches the horizon", "translate English to French: I saw a"]
CLASSES = {
    "features": optimum.ORTModelForFeatureExtraction,
    "causal": optimum.ORTModelForCausalLM,
    "seq2seq": optimum.ORTModelForSeq2SeqLM,
    "speech": optimum.ORTModelForSpeechSeq2Seq,
}

kind, folder, device = sys.argv[1:]
processor = transformers.AutoProcessor.from_pretrained(folder)
settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
if kind == "speech":
    seconds = np.arange(16000) / 16000
    inputs = processor(np.sin(2 * np.pi * 440 * seconds**2), sampling_rate=16000, return_tensors="pt")
    settings |= {"language": "en"}
else:
    if kind == "causal":
        processor.pad_token, processor.padding_side = processor.eos_token, "left"
    inputs = processor(SENTENCES, padding=True, return_tensors="pt")
inputs = inputs.to(device)

provider = "CUDAExecutionProvider" if device == "cuda" else "CPUExecutionProvider"
model = CLASSES[kind].from_pretrained(folder, provider=provider)
results = []
for model.use_io_binding in (False, True):
    results.append(model(**inputs).last_hidden_state if kind == "features" else model.generate(**inputs, **settings))
print(json.dumps([result.tolist() for result in results]))
