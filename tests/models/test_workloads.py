"""The benchmark's models, whole: their answers against ONNX Runtime's, and the plans that they get."""

from functools import cache

import pytest

import steppe
import support
from bench import agree, zoo
from bench.workloads import recipes
from bench.workloads.shapes import FAMILIES
from operator_cases import is_emulated

UNETS = ["unet_nchw", "unet_nhwc"]
DETECTORS = ["faster_rcnn", "mask_rcnn", "cascade_mask_rcnn"]
MODELS = ["resnet18", "resnet50", "resnet101", *UNETS, "ocr_rec", "bert_base", "branch", *DETECTORS]
# Each of these takes seconds on two cores, and has a smaller case of the same model beside it.
GPU_ONLY_CASES = {"b32", "4x320", "8x480", "8x384", "800x1216", "blank"}
# These have the layers of resnet50, unet_nhwc and mask_rcnn, so a machine with no GPU is spared them.
SIMILAR_MODELS = {"resnet101", "unet_nchw", "branch", "faster_rcnn", "cascade_mask_rcnn"}
SHAPE_OPERATORS = {"Shape", "Gather", "Unsqueeze", "Squeeze", "Concat", "Slice", "Cast", "Reshape"}

pytestmark = pytest.mark.large


@cache
def model_of(name):
    return recipes.load(name).SerializeToString()


def assert_accurate(name, feeds, device):
    reference = zoo.reference_session(model_of(name))
    names = [value.name for value in reference.get_inputs()]
    feeds = [dict(zip(names, arrays, strict=True)) for arrays in feeds]
    answers = [reference.run(None, feed) for feed in feeds]
    del reference
    for precision in agree.precisions(device):
        session = support.open_session(model_of(name), device, precision)
        loaded = session.stats()
        for feed, expected in zip(feeds, answers, strict=True):
            off = agree.distance(name, precision, session.run(None, feed), expected)
            assert off <= agree.allowed(name, precision), (precision, [array.shape for array in feed.values()])
        for count in ("plans", "kernels_compiled", "kernels_from_cache"):
            assert session.stats()[count] == loaded[count], f"{count} grew after the load"


@pytest.mark.parametrize("name", MODELS)
def test_cases_meet_the_accuracy_table(name, device):
    if name in SIMILAR_MODELS and is_emulated("cuda"):
        pytest.skip("with no GPU, a similar model stands for it")
    cases = recipes.CASES[name]
    chosen = [case for case in cases if device == "cuda" or case not in GPU_ONLY_CASES]
    assert_accurate(name, [cases[case]() for case in chosen], device)


@pytest.mark.parametrize("name", FAMILIES)
def test_odd_shapes_meet_the_accuracy_table(name, device):
    family = FAMILIES[name]
    shapes = [(1, family.shortest), (3, 33), (1, 91), (2, 66)] + (family.draw(10, seed=2) if device == "cuda" else [])
    assert_accurate(name, [family.feed(*shape).values() for shape in shapes], device)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_transposes_add_no_kernels(precision):
    nchw, nhwc = (steppe.explain(model_of(name), target="sm_90", precision=precision) for name in UNETS)
    assert len(nhwc["kernels"]) <= len(nchw["kernels"])


@pytest.mark.parametrize(("name", "attentions"), [("ocr_rec", 2), ("bert_base", 12)])
def test_shapes_stay_on_the_host_and_attention_is_fused(name, attentions):
    plan = steppe.explain(model_of(name), target="sm_90")
    assert plan["readbacks"] == plan["guards"] == []
    assert [kernel["kind"] for kernel in plan["kernels"]].count("attention") == attentions
    for kernel in plan["kernels"]:
        moves_integers = kernel["output"].startswith("int")
        assert not (moves_integers and {node["op_type"] for node in kernel["nodes"]} <= SHAPE_OPERATORS), kernel


@pytest.mark.parametrize("name", ["branch", "faster_rcnn", "cascade_mask_rcnn"])
def test_counts_and_branches_stay_on_the_gpu(name):
    plan = steppe.explain(model_of(name), target="sm_90")
    assert plan["one_graph"] and plan["readbacks"] == plan["guards"] == []
    assert all(kernel["detail"].startswith("stops at") for kernel in plan["kernels"] if kernel["kind"] == "suppress")
    assert all(kernel["detail"].endswith("4 levels") for kernel in plan["kernels"] if kernel["kind"] == "roi_align")


def test_masks_are_pasted_by_one_kernel():
    plan = steppe.explain(model_of("mask_rcnn"), target="sm_90")
    assert len(plan["readbacks"]) == 1
    assert sum(kernel["output"].endswith(",H,W]") for kernel in plan["kernels"]) == 1
