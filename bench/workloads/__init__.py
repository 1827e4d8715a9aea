"""The benchmark models: their architectures, their exported graphs and their inputs."""

# The arithmetic of each case, which a share of the GPU's peak rate is computed from.
GFLOP: dict[str, dict[str, float]] = {
    "resnet18": {"b1": 3.6},
    "resnet50": {"b1": 8.2, "b32": 262},
    "resnet101": {"b1": 15.6},
    "unet_nchw": {"512": 103},
    "unet_nhwc": {"512": 103},
    "ocr_rec": {"1x160": 5.9, "4x320": 47, "8x480": 141},
    "bert_base": {"1x128": 22, "8x384": 565},
    "branch": {"small": 3.6, "large": 15.6},
    "faster_rcnn": {"800x1216": 394, "480x640": 355, "blank": 355},
    "mask_rcnn": {"800x1216": 459, "480x640": 414, "blank": 355},
    "cascade_mask_rcnn": {"800x1216": 499, "480x640": 297, "blank": 196},
}
