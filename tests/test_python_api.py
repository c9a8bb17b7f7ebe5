"""`bamboo.load`, against transformers, the formulas and the commands."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image
from support.commands import call_main, get_user_error, run_python, train
from support.datasets import PHOTO_PATH, run_predict, write_photos
from support.figures import read_curves, read_svg_text
from support.hub_models import (
    REAL_BERT,
    REAL_GPT2,
    REAL_MODELS,
    assert_tokens_close,
    record_block_outputs,
    save_model_with_preprocessor,
)
from support.runs import randomize_parameters, read_checkpoint

import analyze
import bamboo
from bamboo.blocks.registry import list_block_names
from bamboo.pretrained import load_weights
from model import LanguageModel, split_heads

SENTENCE = "the Film is long, but the music is great"
MAX_WEIGHT_COLOR = (190, 50, 0)  # in a heat map

# Its arguments are an output path, then a model and an input for each recording.
RECORD_UNFUSED_ATTENTION = """
import sys
from itertools import batched

import torch

import bamboo

models = {name: bamboo.load(name, "cpu") for name in sys.argv[2::2]}
torch.nn.functional.scaled_dot_product_attention = None  # the fused branch would now fail
recordings = {}
for name, model_input in batched(sys.argv[2:], 2):
    model = models[name]
    recordings[name] = [model.attention(model_input), model.record_attention(model_input).keys]
torch.save(recordings, sys.argv[1])
"""


@torch.no_grad()
def assert_matches_transformers(name):
    model = bamboo.load(name, "cpu")
    reference = hf.AutoModel.from_pretrained(name, attn_implementation="eager")
    reference = getattr(reference, "vision_model", reference).eval()
    expected_layers = record_block_outputs(reference)

    if model.checkpoint.image is not None:
        model_input = PHOTO_PATH
        processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
        reference_inputs = dict(processor(Image.open(PHOTO_PATH), return_tensors="pt"))
        if reference.config.model_type == "vit_mae":  # keep every patch, in order
            reference.config.mask_ratio = 0.0
            reference_inputs["noise"] = torch.arange(model.encoder.image.grid**2)[None]
    else:
        model_input = SENTENCE
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
        reference_inputs = tokenizer(SENTENCE, return_tensors="pt")
        token_ids = reference_inputs["input_ids"][0].tolist()
        assert model.tokens(SENTENCE) == [tokenizer.decode([token_id]) for token_id in token_ids]
    expected_maps = reference(**reference_inputs, output_attentions=True).attentions

    assert_tokens_close(model.layers(model_input), torch.cat(expected_layers))
    actual_maps = model.attention(model_input)
    torch.testing.assert_close(actual_maps, torch.cat(expected_maps), rtol=0, atol=1e-4)
    assert len(model.tokens(model_input)) == expected_layers[0].shape[1]
    assert not model.training


def compute_queries_and_keys(block_name, attention, x):
    if block_name == "crate":
        return attention.subspaces(x), attention.subspaces(x)
    if block_name.startswith("sas"):
        return x @ attention.query.T + attention.query_bias, attention.key(x)
    if block_name == "value-skipinit":
        return attention.query(x), attention.key(x)
    queries, keys, _ = attention.qkv(x).chunk(3, dim=2)
    return queries, keys


@pytest.mark.parametrize("kind", ["vit", "mae", "clip", "bert", "gpt2", "opt"])
def test_layers_and_attention_match_transformers(kind):
    save_model_with_preprocessor(kind)

    assert_matches_transformers("model")


@pytest.mark.download
@pytest.mark.parametrize("name", REAL_MODELS)
def test_layers_and_attention_match_transformers_on_real_weights(name):
    assert_matches_transformers(name)


@pytest.mark.parametrize("block_name", list_block_names())
def test_attention_map_is_softmax_of_scaled_dot_products(block_name, images_path, tmp_path):
    run = train("train_vit.py", tmp_path, data=images_path, block=block_name, steps=0)
    model = randomize_parameters(bamboo.load(run, "cpu"))
    attention = model.encoder.transformer.blocks[1].attention
    attention_inputs = []
    attention.register_forward_pre_hook(lambda module, args: attention_inputs.append(args[0]))

    maps = model.attention(PHOTO_PATH)

    [x] = attention_inputs
    queries, keys = compute_queries_and_keys(block_name, attention, x)
    scores = split_heads(queries, heads=4) @ split_heads(keys, heads=4).mT / 2  # head size 4
    torch.testing.assert_close(maps[1:], scores.softmax(dim=3))


def test_attention_maps_are_equal_in_fused_and_unfused_branches(project_copy, tmp_path):
    model_path = project_copy / "model.py"
    source, replacement_count = re.subn(
        r"(?m)^(USE_FUSED_ATTENTION = ).*$", r"\1False", model_path.read_text("utf-8")
    )
    assert replacement_count == 1
    model_path.write_text(source, "utf-8")
    inputs_by_model = {}
    arguments = []
    for kind, model_input in [("vit", PHOTO_PATH), ("bert", SENTENCE), ("gpt2", SENTENCE)]:
        name = str(tmp_path / kind)
        save_model_with_preprocessor(kind, name)
        inputs_by_model[name] = model_input
        arguments += [name, model_input]
    output_path = tmp_path / "unfused.pt"

    run_python("-c", RECORD_UNFUSED_ATTENTION, output_path, *arguments, cwd=project_copy)

    recordings = torch.load(output_path)
    for name, model_input in inputs_by_model.items():
        fused_model = bamboo.load(name, "cpu")
        actual_maps, actual_keys = recordings[name]
        torch.testing.assert_close(actual_maps, fused_model.attention(model_input))
        torch.testing.assert_close(actual_keys, fused_model.record_attention(model_input).keys)


@pytest.mark.parametrize(
    ("name", "text", "target_index"),
    [
        ("bert", "a [MASK] b", 2),
        ("gpt2", "a b", -1),
        ("opt", "a b", -1),
        pytest.param(REAL_BERT, "paris is the [MASK] of france.", 4, marks=pytest.mark.download),
        pytest.param(REAL_GPT2, "Paris is the capital of", -1, marks=pytest.mark.download),
    ],
)
@torch.no_grad()
def test_language_model_predictions_match_transformers(name, text, target_index):
    if name not in REAL_MODELS:
        save_model_with_preprocessor(name, name)
    model_class = hf.AutoModelForMaskedLM if "[MASK]" in text else hf.AutoModelForCausalLM
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    logits = model_class.from_pretrained(name)(**tokenizer(text, return_tensors="pt")).logits
    expected_probabilities, expected_ids = logits[0, target_index].softmax(dim=0).topk(3)

    tokens, probabilities = zip(*bamboo.load(name).predict(text, top=3), strict=True)

    assert list(probabilities) == pytest.approx(expected_probabilities.tolist(), abs=1e-4)
    if name in REAL_MODELS:  # a random model has more embeddings than its tokenizer has tokens
        assert list(tokens) == [tokenizer.decode([token_id]) for token_id in expected_ids]


@pytest.mark.parametrize(
    "flags", [{"norm": "pre"}, {"objective": "causal"}], ids=["masked-pre-ln", "causal"]
)
def test_predict_matches_trained_language_model(corpus_path, flags, tmp_path):
    run = train("pretrain_bert.py", tmp_path, data=corpus_path, vocabulary=500, **flags)
    model = bamboo.load(run, "cpu")
    reference = LanguageModel(model.encoder)
    load_weights(reference, read_checkpoint(run)["model"])
    logits, _ = reference(*model.prepare_inputs("the [MASK]"), torch.tensor([[2]]))

    [(_, probability)] = model.predict("the [MASK]", top=1)

    assert probability == pytest.approx(logits.softmax(dim=2).max().item(), rel=1e-4)


def test_predict_matches_predict_command(vit_run, capsys):
    image_path = write_photos(Path("photos")) / "0.png"

    predictions = bamboo.load(vit_run).predict(image_path, top=2)

    actual = [(label, round(probability, 4)) for label, probability in predictions]
    rows = run_predict(capsys, vit_run, image_path, top=2)
    assert actual == [(row["label"], float(row["confidence"])) for row in rows]


def test_measures_of_layers_match_analyze_command(vit_run):
    image_path = write_photos(Path("photos")) / "0.png"
    call_main("analyze.py", "all", vit_run, data=image_path, out=".")
    curves = read_curves("figure1.csv")

    model = bamboo.load(vit_run)
    hidden_states = model.ordinary(model.layers(image_path))

    for measure in analyze.MEASURES:
        expected = curves[str(vit_run), measure.__name__]
        assert measure(hidden_states).tolist() == pytest.approx(expected, rel=1e-4)
    assert image_path.name in read_svg_text("tokens-images.svg")


@pytest.mark.parametrize("name", ["rotated.jpg", "transparent.png", "16-bit.png", "palette.gif"])
def test_path_and_pillow_image_give_identical_layers(vit_run, name):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 200, 4), np.uint8)
    if name == "rotated.jpg":
        pixels = pixels[..., :3]
    elif name == "16-bit.png":
        pixels = pixels[..., 0].astype(np.uint16) * 16
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(name, exif=exif)

    model = bamboo.load(vit_run)

    assert model.layers(Path(name)).equal(model.layers(Image.open(name)))
    assert model.layers(name).shape == (2, 17, 16)


@pytest.mark.parametrize(
    ("model_input", "expected_name"),
    [("a fine film", "a fine film"), ("corrupt.png", "corrupt.png"), (torch.zeros(1), "Tensor")],
    ids=["missing-file", "corrupt-file", "tensor"],
)
def test_image_model_rejects_invalid_input(vit_run, model_input, expected_name):
    Path("corrupt.png").write_text("not an image")
    model = bamboo.load(vit_run)

    assert expected_name in get_user_error(model.layers, model_input)
    assert expected_name in get_user_error(model.predict, model_input)


def test_text_model_takes_tuple_but_rejects_list(bert_run):
    model = bamboo.load(bert_run)

    model.layers(("one", "two"))
    assert "list" in get_user_error(model.layers, ["one", "two"])


def test_empty_text_is_rejected():
    save_model_with_preprocessor("gpt2")
    model = bamboo.load("model")

    model.layers("a")
    assert get_user_error(model.layers, "")


def test_masked_prediction_requires_mask_token(bert_run):
    model = bamboo.load(bert_run)

    model.predict("the [MASK]")
    assert "[MASK]" in get_user_error(model.predict, "the world")


def test_masked_prediction_rejects_text_over_maximum_length(bert_run):
    model = bamboo.load(bert_run)
    max_token_count = 62  # the sequence length is 64, with [CLS] and [SEP]
    longest_text = "[MASK]" + " the" * (max_token_count - 1)

    model.predict(longest_text)
    assert str(max_token_count) in get_user_error(model.predict, longest_text + " the")


def test_layers_truncates_long_text_with_warning(bert_run, capsys):
    model = bamboo.load(bert_run)
    capsys.readouterr()

    hidden_states = model.layers("the " * 99)

    assert hidden_states.shape[1] == 64
    assert "64" in capsys.readouterr().err


def test_negative_top_is_rejected(vit_run):
    message = get_user_error(bamboo.load(vit_run).predict, PHOTO_PATH, top=-1)

    assert "top" in message
    assert "-1" in message


def test_unknown_bundled_model_error_lists_available_models():
    assert "included:vit" in get_user_error(bamboo.load, "included:nothing")


def test_predict_rejects_model_without_classifier(mae_run):
    model = bamboo.load(mae_run)

    model.layers(PHOTO_PATH)
    assert str(mae_run) in get_user_error(model.predict, PHOTO_PATH)


def test_ordinary_takes_one_layer_but_rejects_attention_maps(bert_run):
    model = bamboo.load(bert_run)
    last_layer = model.layers("the world")[-1]

    assert model.ordinary(last_layer).shape == (2, 16)
    assert get_user_error(model.ordinary, model.attention("the world"))


def test_attention_figure_has_strongest_color_at_largest_weights(bert_run):
    model = bamboo.load(bert_run)
    antidiagonal_maps = torch.eye(4).flip(0).expand(2, 1, 4, 4)
    model.attention = lambda text: antidiagonal_maps

    pixels = np.array(model.draw_attention("the world"))

    first_panel = pixels[:300]
    rows, columns = np.nonzero((first_panel == MAX_WEIGHT_COLOR).all(axis=2))
    assert np.corrcoef(rows, columns)[0, 1] < -0.8
