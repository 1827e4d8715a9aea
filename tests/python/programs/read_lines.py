"""Prints, as JSON, what RapidOCR reads in a drawn picture. The argument is "cpu" or "cuda"."""

import json
import sys
from pathlib import Path

import numpy as np
import rapidocr
from PIL import Image, ImageDraw, ImageFont

picture = Image.new("RGB", (320, 128), "white")
for top, line in ((16, "Grass to the horizon"), (72, "Gate 42")):
    ImageDraw.Draw(picture).text((16, top), line, "black", ImageFont.load_default(28))

# Given paths, RapidOCR downloads nothing. The detector would otherwise enlarge the picture.
models = Path(rapidocr.__file__).with_name("models")
parameters = {
    f"{task}.model_path": str(next(models.glob(f"*_{task.lower()}_*.onnx"))) for task in ("Det", "Cls", "Rec")
}
parameters |= {"Det.limit_side_len": 128, "Global.log_level": "error"}
parameters["EngineConfig.onnxruntime.use_cuda"] = sys.argv[1] == "cuda"
result = rapidocr.RapidOCR(params=parameters)(picture)
print(json.dumps({"labels": result.txts, "scores": result.scores, "boxes": np.asarray(result.boxes).tolist()}))
