"""Converts Keras's architectures with tf2onnx, as DIR/NAME.onnx. skeleton.py takes them from there.

    python -m bench.architectures.export_keras DIR

Needs tensorflow and tf2onnx; the skeletons came from TensorFlow 2.22, Keras 3.16 and tf2onnx 1.17.
"""

from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf2onnx

from bench.harness import command_line

MODELS = {
    "keras_inception_v3": tf.keras.applications.InceptionV3,
    # The converter would turn the constants of its preprocessing into inputs.
    "keras_efficientnet_v2": partial(tf.keras.applications.EfficientNetV2B0, include_preprocessing=False),
}


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("dir", type=Path)
    folder = parser.parse_args().dir
    tf.keras.utils.set_random_seed(0)
    for name, application in MODELS.items():
        model = application(weights=None)
        for vector in model.weights:
            if len(vector.shape) == 1 and vector.shape[0] > 3:  # The converter merges or drops equal ones.
                vector.assign(vector + np.random.randint(-2, 3, vector.shape) / 16)
        signature = [tf.TensorSpec(model.input_shape, tf.float32, "input")]
        function = tf.function(partial(model, training=False))
        tf2onnx.convert.from_function(function, signature, output_path=str(folder / f"{name}.onnx"))


if __name__ == "__main__":
    main()
