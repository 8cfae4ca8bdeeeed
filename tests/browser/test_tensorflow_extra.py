"""The tensorflow extra. `make test-tensorflow` runs these, in an environment that has it."""

import json

import numpy as np
import pytest

from disco_py.errors import DiscoError
from disco_py.export.layout import is_export_file
from disco_py.export.parity import last_logits
from disco_py.export.site import export_model
from disco_py.model.generate import generate

from .checks import greedy, logit_error, torch_logits

pytestmark = pytest.mark.tensorflow

IDS = [17, 400, 3, 1999, 64]


@pytest.fixture(params=["lively_model", "llama"])
def model(request):
    return request.getfixturevalue(request.param)


def test_tensorflow_loads_the_saved_model_and_gives_pytorchs_logits(model, disco, tmp_path):
    import tensorflow as tf

    model.save(tmp_path / "model")
    out = tmp_path / "saved"
    result = disco("export", tmp_path / "model", "--out", out, "--format", "saved-model")
    assert result.stderr.startswith("Wrote")
    loaded = tf.saved_model.load(out)
    step = loaded.signatures["serving_default"]
    shapes = {
        name: [size or -1 for size in spec.shape]
        for name, spec in step.structured_input_signature[1].items()
    }
    logits = last_logits(lambda inputs: step(**inputs), shapes, IDS)
    assert np.abs(logits[:2048] - torch_logits(model, IDS)).max() < 1e-3
    with pytest.raises(DiscoError, match=r"holds|not empty"):
        export_model(model, out, format="saved-model")


def test_a_converted_site_gives_pytorchs_logits_and_text(model, open_model, tmp_path):
    site = export_model(model, tmp_path / "site", dtype="float32", via_converter=True)
    assert "Converter" in json.loads((site / "model.json").read_text())["convertedBy"]
    assert all(is_export_file(file.name) for file in site.iterdir())
    page = open_model(site)
    for length in (1, 2, 5):
        assert logit_error(page, model, IDS[:length]) < 1e-3
    assert greedy(page, "A class", 30) == generate(
        model, "A class", max_new_tokens=30, temperature=0
    )


def test_a_converted_site_is_float16_by_default(lively_model, open_model, tmp_path):
    site = export_model(lively_model, tmp_path / "site", via_converter=True)
    stored = sum(file.stat().st_size for file in site.glob("*.bin"))
    assert stored < 2.1 * lively_model.module.num_parameters()
    assert logit_error(open_model(site), lively_model, IDS) < 0.05


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_tensorflowjs_reads_the_shards_that_we_write(dtype, lively_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDF_DISABLE_WELCOME_MESSAGE", "1")  # it takes pytest for a notebook
    from tensorflowjs.read_weights import read_weights

    site = export_model(lively_model, tmp_path / "site", dtype=dtype)
    manifest = json.loads((site / "model.json").read_text())["weightsManifest"]
    read = [entry["data"] for entry in read_weights(manifest, str(site), flatten=True)]
    for name, weight in lively_model.module.named_parameters():
        expected = weight.detach().numpy()
        expected = expected.astype(dtype) if expected.ndim > 1 else expected
        assert any(np.array_equal(x, expected) or np.array_equal(x.T, expected) for x in read), name
