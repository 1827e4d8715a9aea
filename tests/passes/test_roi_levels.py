"""The RoiAligns of a feature pyramid's levels become one."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, noise
from support import check, model_from_text, open_session, raises

CONSTANTS = {
    "first": i64([0]),
    "zero": i64(0),
    "bins": i64([10, 2, 3]),
    "columns": i64([1, 2, 3, 4]),
    "units": i64([-1, 1, 1, 1]),
    **{f"level{i}": i64(i) for i in range(3)},
}
SCATTER_ND = "at{i} = Transpose(found{i})  pooled{next} = ScatterND(pooled{i}, at{i}, part{i})"
SCATTER_ELEMENTS = """column{i} = Reshape(rows{i}, units)  shape{i} = Shape(part{i})
    at{i} = Expand(column{i}, shape{i})  pooled{next} = ScatterElements(pooled{i}, at{i}, part{i})"""


def pyramid(scatter=SCATTER_ND, test="Equal", attributes="sampling_ratio=2", change="Identity(own{i})", fill=0):
    level = f"""mask{{i}} = {test}(levels, level{{i}})  found{{i}} = NonZero(mask{{i}})
        rows{{i}} = Squeeze(found{{i}}, first)  own{{i}} = Gather(rois, rows{{i}})  changed{{i}} = {change}
        number{{i}} = Gather<axis=1>(own{{i}}, zero)  images{{i}} = Cast<to=7>(number{{i}})
        boxes{{i}} = Gather<axis=1>(changed{{i}}, columns)
        part{{i}} = RoiAlign<output_height=2, output_width=3, spatial_scale={{scale}}, {attributes}>
            (x{{i}}, boxes{{i}}, images{{i}})
        {scatter}"""
    levels = "\n".join(level.format(i=i, next=i + 1, scale=1 / 2**i) for i in range(3))
    return model_from_text(
        f"""g (float[2,10,16,20] x0, float[2,10,8,10] x1, float[2,10,4,5] x2, float[N,5] rois, int64[N] levels)
        => (float[N,10,2,3] pooled3) {{
        count = Shape(levels)  shape = Concat<axis=0>(count, bins)
        pooled0 = ConstantOfShape<value=float[1] {{{fill}}}>(shape)
        {levels} }}""",
        initializers=CONSTANTS,
    )


def feed_of(levels):
    count = len(levels)
    corners = np.abs(noise(count, 2)) * 6
    rois = np.concatenate([np.arange(count)[:, None] % 2, corners, corners + np.abs(noise(count, 2, seed=1)) * 9], 1)
    return {f"x{i}": noise(2, 10, 16 >> i, 20 >> i) for i in range(3)} | {"rois": f32(rois), "levels": i64(levels)}


def kinds_of(model):
    return [kernel["kind"] for kernel in steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]]


MERGED = {
    "by ScatterElements": pyramid(SCATTER_ELEMENTS),
    "adaptive samples, where the last of several levels wins": pyramid(test="GreaterOrEqual", attributes='mode="avg"'),
    "maxima": pyramid(attributes='mode="max"'),
}
LEFT = {
    "boxes that depend on their neighbours": pyramid(change="CumSum(own{i}, zero)"),
    "a background that is not zero": pyramid(fill=1),
}


@pytest.mark.parametrize("name", MERGED)
def test_levels_share_a_kernel(name, device):
    kinds = kinds_of(MERGED[name])
    assert kinds.count("roi_align") == 1
    assert "compact" not in kinds
    check(MERGED[name], [feed_of([0, 2, 1, -1, 1, 2, 0, 7]), feed_of([1])], device, atol=1e-5)


@pytest.mark.parametrize("name", LEFT)
def test_other_scatters_stay(name):
    assert kinds_of(LEFT[name]).count("roi_align") == 3


def test_a_bad_image_fails_only_a_region_that_is_pooled(device):
    model = MERGED["by ScatterElements"]
    feed = feed_of([0, -1, 2])
    feed["rois"][1, 0] = 5
    check(model, feed, device, atol=1e-5)
    with raises(steppe.errors.SteppeError, "an index is out of range"):
        open_session(model, device).run(None, feed | {"levels": i64([0, 1, 2])})
