"""The figures of analyze.py: which are written, what they draw, and the values in captions."""

import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from support.commands import call_main, get_user_error, train
from support.figures import find_svg_elements, read_curves, read_svg_text

import analyze
from bamboo.analysis.attention_maps import select_layers
from bamboo.analysis.figures import describe_largest_increase, make_lines
from bamboo.analysis.hidden_states import LabeledModel
from bamboo.analysis.inputs import PHOTOS_DIRECTORY, load_inputs
from bamboo.analysis.statistics import LayerMetrics, describe_trend
from bamboo.plotting.grids import draw_heat_map
from bamboo.pretrained import load_encoder, load_tokenizer, open_checkpoint


def find_numbers(text):
    return re.findall(r"\d+(?:\.\d+)?", text)


def remove_whitespace(text):
    """Make `text` independent of where its lines were wrapped."""
    return "".join(text.split())


def make_single_layer_metrics(values):
    metrics = LayerMetrics(name="name", label="label", modality="text")
    metrics.add(0, {"measure": values})
    return metrics


def make_random_metrics(label):
    """Return two layers of every measure, both with and without outliers."""
    metrics = LayerMetrics(name=label, label=label, modality="images")
    for layer in range(2):
        metrics.add(layer, analyze.compute_measures(torch.randn(3, 5, 8)))
    return metrics


def test_band_of_one_seed_is_t_interval_over_examples():
    values = torch.randn(20)
    expected = stats.ttest_1samp(values, 0).confidence_interval()

    (line,) = make_lines([make_single_layer_metrics(values)], "measure")

    assert np.ravel(line.ys) == pytest.approx(expected, rel=1e-3)


def test_band_of_several_seeds_is_range_of_their_means():
    values = torch.randn(2, 20)
    seeds = [make_single_layer_metrics(seed_values) for seed_values in values]

    (line,) = make_lines(seeds, "measure")

    assert np.ravel(line.ys) == pytest.approx(values.mean(dim=1), rel=1e-4)


@pytest.mark.parametrize(
    ("curve", "expected_trend", "expected_numbers"),
    [
        pytest.param([0.2, 0.3, 0.8], "rises", ["0.20", "0.80"], id="increasing"),
        pytest.param([0.5, 0.4, 0.3], "falls", ["0.50", "0.30"], id="decreasing"),
        pytest.param([0.2, 0.26, 0.23], "flat", ["0.20", "0.23"], id="flat"),
        pytest.param([0.2, 0.7, 0.21], "maximum", ["0.20", "0.21", "0.70"], id="maximum"),
        pytest.param([0.5, 0.3, 0.6], "minimum", ["0.50", "0.60", "0.30"], id="minimum"),
    ],
)
def test_describe_trend_classifies_curve(curve, expected_trend, expected_numbers):
    description = describe_trend(curve)

    assert expected_trend in description
    assert find_numbers(description) == expected_numbers


def test_default_command_draws_and_lists_every_figure_offline(monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    call_main("analyze.py", samples=16, device="cpu")

    output = capsys.readouterr().out
    output_directory = Path("runs/figures")
    listed_paths = {Path(path) for path in re.findall("^wrote (.*)", output, re.MULTILINE)}
    assert listed_paths == set(output_directory.glob("[!.]*"))
    for stem in ("figure1", "figure2", "figure3"):
        for suffix in (".png", ".svg", ".csv"):
            assert output_directory / f"{stem}{suffix}" in listed_paths
    assert {Image.open(path).size for path in output_directory.glob("*.png")} == {(1600, 900)}

    curves = read_curves(output_directory / "figure3.csv")
    curve = curves["included:text-masked", "centered_abs_cosine"]
    for text in (read_svg_text(output_directory / "figure3.svg"), output):
        caption = remove_whitespace(text)
        assert re.search(rf"BERT\D+{curve[0]:.2f}\D+{curve[-1]:.2f}", caption)
        assert remove_whitespace(analyze.PAPER_EXPECTATION) in caption
        assert re.search(r"\D12\D+64\D", caption)  # depth and width
        assert re.search(r"\D16\D+Fashion-MNIST", caption)  # --samples


def test_figure2_caption_counts_layers_with_beta_above_one(mae_run, vit_run):
    call_main("analyze.py", "figure2", mae_run, vit_run, labels=["LABEL_A", "LABEL_B"], out=".")

    curves = read_curves("figure2.csv")
    qk_count = sum(beta > 1 for beta in curves[str(mae_run), "beta_qk"])
    v_count = sum(beta > 1 for beta in curves[str(mae_run), "beta_v"])
    sentence = re.search(r"LABEL_A\D+LABEL_B([^.]*)", read_svg_text("figure2.svg"))[1]
    threshold, *counts = map(int, find_numbers(sentence))
    assert threshold == 1
    assert counts == [qk_count, 2, v_count]  # 2 is the depth


def test_figure2_labels_several_pairs_by_first_pair(mae_run, vit_run):
    labels = ["LABEL_A", "LABEL_B", "LABEL_C", "LABEL_D"]

    call_main("analyze.py", "figure2", mae_run, vit_run, mae_run, mae_run, labels=labels, out=".")

    assert re.findall(r"LABEL_\w", read_svg_text("figure2.svg")) == ["LABEL_A", "LABEL_B"]


@torch.no_grad()
def test_tokens_figure_draws_centered_cosine_matrix(bert_run):
    sentence = "the world and the peace"
    checkpoint = open_checkpoint(str(bert_run))
    tokenizer = load_tokenizer(checkpoint)
    encoder = load_encoder(checkpoint)
    input_ids = tokenizer.prefix_ids + tokenizer.encode(sentence) + tokenizer.suffix_ids
    H = encoder.transformer(encoder.embed_inputs(torch.tensor([input_ids])))[0, 1:-1].numpy()
    C = H - H.mean(axis=0)
    C /= np.linalg.norm(C, axis=1, keepdims=True)

    with patch("bamboo.analysis.tokens.draw_heat_map", wraps=draw_heat_map) as heat_map_spy:
        call_main("analyze.py", "tokens", bert_run, sentence=sentence, out=".")

    (last_layer_matrix,) = heat_map_spy.call_args.args
    assert last_layer_matrix.cpu().numpy() == pytest.approx(C @ C.T, abs=1e-4)
    svg_text = read_svg_text("tokens-text.svg")
    for row_title in select_layers(depth=2):
        assert f"{row_title} {sentence}" in svg_text  # a row's tick labels follow its title


def test_tokens_figure_rejects_sentence_under_three_tokens(bert_run):
    message = get_user_error(call_main, "analyze.py", "tokens", bert_run, sentence="the")

    assert "--sentence" in message
    assert "3" in find_numbers(message)


def test_large_image_model_defaults_to_bundled_photos(capsys):
    train("train_vit.py", "large", steps=0, image_size=96, patch=32)

    call_main("analyze.py", "figure1", "large", out="default")

    assert not capsys.readouterr().err
    call_main("analyze.py", "figure1", "large", data=PHOTOS_DIRECTORY, out="photos")
    assert read_curves("default/figure1.csv") == read_curves("photos/figure1.csv")
    cfg = analyze.Settings()
    inputs = load_inputs(LabeledModel("large", "label", cfg), cfg)
    assert find_numbers(inputs.description) == ["6"]
    assert inputs.description in read_svg_text("default/figure1.svg")


def test_all_skips_figure2_for_block_without_qkv_weights(images_path, capsys):
    train("pretrain_mae.py", "mae", data=images_path, block="crate", steps=0)
    train("train_vit.py", "vit", data=images_path, block="crate", steps=0)

    call_main("analyze.py", "all", "mae", "vit", data=images_path, samples=2, out="all")

    assert "Figure 2" in capsys.readouterr().out
    assert not Path("all/figure2.png").exists()
    assert Path("all/figure3.png").exists()
    assert Path("all/tokens-images.png").exists()


def test_all_fails_if_figure2_is_unwritable(images_path, mae_run, vit_run):
    Path("all/figure2.png").mkdir(parents=True)
    flags = {"data": images_path, "samples": 2, "out": "all"}

    message = get_user_error(call_main, "analyze.py", "all", mae_run, vit_run, **flags)

    assert "figure2.png" in message


@pytest.mark.parametrize(
    ("labels", "is_compared"),
    [
        pytest.param(["LABEL_A"], False, id="one-model"),
        pytest.param(["LABEL_A", "LABEL_B"], True, id="two-models"),
    ],
)
def test_figure1_caption_compares_models_but_not_outlier_variants(labels, is_compared):
    all_metrics = [make_random_metrics(label) for label in labels]

    with patch("analyze.describe_largest_increase", wraps=describe_largest_increase) as compare_spy:
        analyze.draw_figure1(analyze.Settings(labels=labels, out="."), all_metrics)

    assert compare_spy.called == is_compared
    texts = [element.text for element in find_svg_elements("figure1.svg", "text")]
    legend_labels = texts[texts.index("LABEL_A") :]
    assert sum(label.startswith("LABEL_A") for label in legend_labels) == 2  # and without outliers
