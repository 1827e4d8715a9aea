"""Other architectures as their exporters wrote them. `python -m bench architectures` has the rest."""

import numpy as np
import pytest

import steppe
import support
from bench import agree, zoo
from bench.architectures.cases import SKELETONS, feeds
from bench.workloads import recipes

# Small ones, with each exporter among them.
SAMPLE = {
    "shufflenet_v2": "b1",
    "ssdlite": "480x640",
    "mobilevit_xs": "b1",
    "keras_efficientnet_v2": "b1",
    "picodet": "1x800x608",
    "piper": "41",
}

pytestmark = pytest.mark.large


def model_and_feed(name, case):
    model = recipes.load(name, SKELETONS)
    return model.SerializeToString(), feeds(name, model)[case]


@pytest.mark.parametrize(("name", "case"), SAMPLE.items())
def test_gives_onnxruntimes_answers(name, case, device):
    model, feed = model_and_feed(name, case)
    expected = zoo.reference_session(model).run(None, feed)
    assert all(output.size > 0 and output.std() > 0 for output in expected)
    precision = agree.precisions(device)[0]
    got = support.run(model, feed, device, precision)
    assert agree.distance(name, precision, got, expected) <= agree.allowed(name, precision)


def test_a_decoder_steps_on_its_own_cache_with_one_plan(device):
    model, feed = model_and_feed("smollm2", "prompt")
    kinds = [kernel["kind"] for kernel in steppe.explain(model, target="sm_90")["kernels"]]
    assert kinds.count("attention") == 8
    precision = agree.precisions(device)[0]
    session, reference = support.open_session(model, device, precision), zoo.reference_session(model)
    own = feed
    for length in range(48, 53):
        got, expected = session.run(None, own), reference.run(None, feed)
        assert got[1].shape == (1, 3, length, 64)
        assert agree.relative_error(got, expected) <= agree.allowed("smollm2", precision)
        step = [expected[0][:, -1:].argmax(-1), np.ones((1, length + 1), np.int64), np.array([[length]])]
        own, feed = (dict(zip(feed, [*step, *outputs[1:]], strict=True)) for outputs in (got, expected))
    assert session.stats()["plans"] == 1
