"""examples/any_model.py, which measures models through transformers."""

from pathlib import Path

import pytest
import transformers as hf
from support.commands import call_main, get_user_error
from support.figures import read_curves
from support.hub_models import (
    MODEL_SHAPE,
    REAL_MODELS,
    REAL_TIMM_VIT,
    TEXT_MODEL_CONFIG,
    save_model_with_preprocessor,
    update_json,
)

import bamboo


def assert_curves_match_analyze(name, samples):
    call_main("examples/any_model.py", name, samples=samples, out="actual")
    call_main("analyze.py", "figure1", name, samples=samples, out="expected")

    actual = read_curves("actual/figure1.csv")
    expected = read_curves("expected/figure1.csv")
    assert Path("actual/figure1.png").exists()
    assert actual.keys() == expected.keys()
    for (model, measure), expected_curve in expected.items():
        tolerance = 0.05 if "outlier" in measure else 5e-3  # the image processors round differently
        approximate_curve = pytest.approx(expected_curve, rel=tolerance, abs=tolerance / 5)
        assert actual[model, measure] == approximate_curve, measure


def save_llama():
    save_model_with_preprocessor("gpt2", "llama")
    hf.LlamaModel(hf.LlamaConfig(**TEXT_MODEL_CONFIG, intermediate_size=9)).save_pretrained("llama")
    update_json("llama/tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


def save_dinov2():
    save_model_with_preprocessor("vit", "dinov2")
    config = hf.Dinov2WithRegistersConfig(**MODEL_SHAPE, image_size=32, patch_size=8)
    hf.AutoModel.from_config(config).save_pretrained("dinov2")


@pytest.mark.parametrize("kind", ["vit", "mae", "clip", "bert", "gpt2", "opt"])
def test_curves_match_analyze(kind):
    save_model_with_preprocessor(kind)

    assert_curves_match_analyze("model", samples=5)


@pytest.mark.download
@pytest.mark.parametrize("name", [*REAL_MODELS, REAL_TIMM_VIT])
def test_curves_match_analyze_on_real_weights(name):
    assert_curves_match_analyze(name, samples=2)


def test_measures_architectures_that_bamboo_cannot_load():
    save_llama()
    save_dinov2()

    call_main("examples/any_model.py", "llama", "dinov2", samples=2, out=".")

    curves = read_curves("figure3.csv")
    for name in ("llama", "dinov2"):
        assert "examples.any_model" in get_user_error(bamboo.load, name)
        assert len(curves[name, "cosine"]) == MODEL_SHAPE["num_hidden_layers"]


def test_model_with_missing_block_weights_is_rejected():
    save_llama()
    update_json("llama/config.json", num_hidden_layers=4)

    assert "layers.3." in get_user_error(call_main, "examples/any_model.py", "llama")


def test_missing_directory_is_rejected():
    assert "./nowhere" in get_user_error(call_main, "examples/any_model.py", "./nowhere")
