"""The values that analyze.py measures, its inputs, its errors and its memory use."""

import weakref
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.commands import call_main, get_user_error, train
from support.figures import read_csv_rows, read_curves
from support.hub_models import TEXT_MODEL_CONFIG, train_tokenizer
from support.runs import randomize_parameters, read_checkpoint

import analyze
from bamboo.analysis.hidden_states import LabeledModel, map_layers, measure_hidden_states
from bamboo.analysis.inputs import MAX_BATCH_ELEMENTS, load_inputs, select_sequences
from bamboo.analysis.outliers import OutlierFigure
from bamboo.images.sources import load_image_splits
from bamboo.pretrained import load_encoder, load_tokenizer, open_checkpoint
from bamboo.text.labeled import load_labeled_texts
from model import Block


def load_model_and_inputs(name, **settings):
    cfg = analyze.Settings(**settings)
    model = LabeledModel(str(name), "label", cfg)
    return model, load_inputs(model, cfg)


def save_attention_weights(run_directory, path, query_entries, value_scale):
    """Save a copy of the run whose second block has known spectral norms.

    They are `query_entries[0]` for W_Q W_K^T, and `value_scale` for W_V.
    """
    W_Q = torch.zeros(16, 16)
    W_Q[5, 0] = query_entries[0]
    W_Q[1, 1] = query_entries[1]  # no effect, as column 1 of W_K is zero
    W_K = torch.zeros(16, 16)
    W_K[3, 0] = 1
    W_V = value_scale * torch.eye(16)

    checkpoint = read_checkpoint(run_directory)
    qkv_weight = torch.cat([W_Q.T, W_K.T, W_V.T])
    checkpoint["model"]["encoder.transformer.blocks.1.attention.qkv.weight"] = qkv_weight
    del checkpoint["reference_outputs"]  # they describe the weights before this edit
    torch.save(checkpoint, path)


def join_ids(ids):
    return " ".join(map(str, ids))


def assert_sequences_come_from(text, sequences, tokenizer):
    text_ids = join_ids(tokenizer.encode(text))
    for sequence in sequences:
        assert join_ids(sequence[1:-1].tolist()) in text_ids


@pytest.fixture
def outlier_checkpoint(mae_run):
    """The name of an MAE whose patch at row 1, column 3 of the 4 x 4 grid has a very high norm."""
    checkpoint = read_checkpoint(mae_run)
    token_index = 1 + 4 * 1 + 3  # the class token is first
    checkpoint["model"]["encoder.positions"][token_index] += 500 * torch.randn(16)
    del checkpoint["reference_outputs"]  # they describe the weights before this edit
    torch.save(checkpoint, "outlier.pt")
    return "outlier.pt"


@torch.no_grad()
def test_figure1_matches_unbatched_patch_hidden_states(images_path, mae_run):
    encoder = load_encoder(open_checkpoint(str(mae_run)))
    deviations = []

    def record_deviation(block, inputs, output):
        patch_states = output[0, 1:].numpy()
        deviations.append(patch_states.std(axis=0, ddof=1).mean())

    encoder.transformer.blocks[0].register_forward_hook(record_deviation)
    for pixels in load_image_splits(str(images_path)).validation.items:
        image = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
        encoder((image - encoder.image.mean[0]) / encoder.image.std[0])

    call_main(
        "analyze.py", "figure1", mae_run, data=images_path, samples=200, device="cpu", out="."
    )

    rows = read_csv_rows("figure1.csv")
    assert len(rows) == 2 * 7  # layers x measures
    assert {row["model"] for row in rows} == {str(mae_run)}
    assert rows[0]["layer"] == "1"
    assert rows[0]["measure"] == "std"
    assert float(rows[0]["value"]) == pytest.approx(np.mean(deviations), rel=1e-4)
    assert Image.open("figure1.png").size == (1600, 900)


def test_csv_escapes_model_name_that_is_a_formula(images_path, mae_run):
    name = '=1+1,"x"'
    Path(name).symlink_to(mae_run)

    call_main("analyze.py", "figure1", name, data=images_path, out=".")

    assert read_csv_rows("figure1.csv")[0]["model"] == f"'{name}"


def test_figure2_betas_of_known_weights(mae_run):
    save_attention_weights(mae_run, "mae.pt", query_entries=(6, 0), value_scale=3)
    save_attention_weights(mae_run, "vit.pt", query_entries=(2, 100), value_scale=2)

    call_main("analyze.py", "figure2", "mae.pt", "vit.pt", out=".")

    actual = {}
    for row in read_csv_rows("figure2.csv"):
        actual[row["measure"], row["layer"]] = float(row["value"])
    assert actual == {
        ("beta_qk", "1"): 1,
        ("beta_qk", "2"): 3,
        ("beta_v", "1"): 1,
        ("beta_v", "2"): 1.5,
    }


def test_figure2_rejects_classifier_before_masked_model(mae_run, vit_run):
    message = get_user_error(call_main, "analyze.py", "figure2", vit_run, mae_run, out=".")

    assert str(vit_run) in message
    call_main("analyze.py", "figure2", mae_run, vit_run, out=".")


def test_figure2_rejects_mixed_modalities(bert_run, vit_run):
    message = get_user_error(call_main, "analyze.py", "figure2", bert_run, vit_run, out=".")

    assert "figure2" in message
    call_main("analyze.py", "figure2", bert_run, bert_run, out=".")


def test_figure2_rejects_unequal_depths(images_path, mae_run):
    train("train_vit.py", "deeper", data=images_path, depth=3, steps=0)

    message = get_user_error(call_main, "analyze.py", "figure2", mae_run, "deeper")

    assert "2 x 16" in message
    assert "3 x 16" in message


def test_figure2_rejects_odd_model_count(mae_run):
    message = get_user_error(call_main, "analyze.py", "figure2", mae_run, out=".")

    assert "figure2" in message
    call_main("analyze.py", "figure2", mae_run, mae_run, out=".")


def test_text_model_rejects_corpus_given_as_data(corpus_path, bert_run):
    message = get_user_error(call_main, "analyze.py", "figure1", bert_run, data=corpus_path)

    assert "--text" in message
    assert "--data" in message
    call_main("analyze.py", "figure1", bert_run, text=corpus_path, samples=2)


def test_outlier_curves_are_written_only_for_model_with_outliers(
    images_path, mae_run, outlier_checkpoint
):
    call_main("analyze.py", "figure1", outlier_checkpoint, mae_run, data=images_path, out=".")

    curves = read_curves("figure1.csv")
    assert curves[outlier_checkpoint, "outliers"] == [1, 1]
    assert (str(mae_run), "outliers") not in curves
    inlier_std = curves[outlier_checkpoint, "std_without_outliers"][0]
    assert inlier_std < curves[outlier_checkpoint, "std"][0] / 10
    assert Path("figure1_outliers.png").exists()


@torch.no_grad()
def test_outlier_figure_draws_box_around_outlier_patch(images_path, outlier_checkpoint):
    model, inputs = load_model_and_inputs(outlier_checkpoint, data=str(images_path))
    metrics = measure_hidden_states(model, inputs, analyze.compute_measures)
    figure = OutlierFigure(analyze.find_outliers, analyze.OUTLIER_THRESHOLD)

    figure.add_model(model, inputs, metrics)

    (images,) = figure.rows.values()
    is_yellow = (np.array(images[0]) == (255, 255, 0)).all(axis=2)
    ys, xs = np.nonzero(is_yellow)
    assert (ys.min(), ys.max()) == (84, 168)  # a patch is drawn 84 pixels wide
    assert (xs.min(), xs.max()) == (252, 335)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_type", "measured_tokens"),
    [
        pytest.param("bert", "wordpiece", slice(1, -1), id="bert"),
        pytest.param("gpt2", "bpe", slice(1, None), id="gpt2"),
    ],
)
def test_figure3_excludes_special_and_first_tokens(
    images_path, mae_run, model_type, tokenizer_type, measured_tokens
):
    tokenizer = train_tokenizer(tokenizer_type, "text")
    settings = TEXT_MODEL_CONFIG | {"vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    reference = transformers.AutoModel.from_config(config).eval()
    randomize_parameters(reference)
    reference.save_pretrained("text")
    sentence = "The Congress has worked for a lasting peace."
    Path("short.txt").write_text(sentence)
    output = reference(**tokenizer(sentence, return_tensors="pt"), output_hidden_states=True)
    hidden_states = output.hidden_states[2][:, measured_tokens].detach()

    call_main("analyze.py", "figure3", mae_run, "text", data=images_path, text="short.txt", out=".")

    curves = read_curves("figure3.csv")
    for measure in analyze.MEASURES:
        expected = measure(hidden_states).item()
        assert curves["text", measure.__name__][1] == pytest.approx(expected, rel=1e-3)
    assert len(curves[str(mae_run), "std"]) == 2


@torch.no_grad()
def test_sheet_statistics_are_over_examples_not_batches(images_path, vit_run):
    model, inputs = load_model_and_inputs(vit_run, data=str(images_path), samples=30)
    (batch,) = inputs.iterate_batches()
    cosines = map_layers(model, batch, analyze.cosine)[1].cpu().numpy()
    elements_per_image = 17 * 16  # tokens x width

    with patch("bamboo.analysis.inputs.MAX_BATCH_ELEMENTS", 7 * elements_per_image):
        call_main("analyze.py", "sheet", vit_run, data=images_path, samples=30, out=".")

    curves = read_curves("sheet.csv")
    assert curves[str(vit_run), "cosine"][1] == pytest.approx(cosines.mean(), rel=1e-4)
    assert curves[str(vit_run), "cosine_deviation"][1] == pytest.approx(cosines.std(), rel=1e-3)


def test_default_sequences_come_from_validation_reviews(bert_run):
    tokenizer = load_tokenizer(open_checkpoint(str(bert_run)))
    validation = load_labeled_texts(None).validation_splits[0]
    validation_text = "\n".join(text for (text,) in validation.texts)

    sequences, _ = select_sequences(None, 9, tokenizer, max_length=32)

    assert sequences.shape == (9, 32)
    assert_sequences_come_from(validation_text, sequences, tokenizer)


def test_sequences_of_unsplit_corpus_come_from_its_end(bert_run, corpus_path):
    tokenizer = load_tokenizer(open_checkpoint(str(bert_run)))
    corpus_tail = corpus_path.read_text("utf-8")[-3000:]

    sequences, _ = select_sequences(str(corpus_path), 9, tokenizer, max_length=32)

    assert sequences.shape == (9, 32)
    assert_sequences_come_from(corpus_tail, sequences, tokenizer)


@torch.no_grad()
def test_only_current_block_activations_are_in_memory():
    train("train_vit.py", "deep", depth=12, width=64, steps=0)
    model, inputs = load_model_and_inputs("deep", samples=2000, device="cpu")
    live_storages = weakref.WeakSet()
    element_counts = []

    def track_storage(block, block_inputs, output):
        live_storages.add(output.untyped_storage())

    def check_memory(hidden_states):
        element_counts.append(hidden_states.numel())
        assert 1 <= len(live_storages) <= 2  # the block's output and, after block 1, its input

    for block in model.encoder.transformer.blocks:
        block.register_forward_hook(track_storage)

    for batch in inputs.iterate_batches():
        map_layers(model, batch, check_memory)

    assert len(element_counts) > 12  # there was more than one batch
    assert max(element_counts) <= MAX_BATCH_ELEMENTS


def test_layer_by_layer_keeps_one_block_on_device_with_same_results(images_path, vit_run):
    flags = {"data": images_path, "device": "cpu"}
    call_main("analyze.py", "figure1", vit_run, **flags, out="expected")
    blocks_on_device = set()
    block_counts = []

    def move_to_device(block, device):
        blocks_on_device.add(block)
        block_counts.append(len(blocks_on_device))
        return block

    def move_to_cpu(block):
        blocks_on_device.remove(block)
        return block

    with patch.object(Block, "to", move_to_device), patch.object(Block, "cpu", move_to_cpu):
        call_main("analyze.py", "figure1", vit_run, **flags, layer_by_layer=True, out="actual")

    assert block_counts == [1, 1]
    assert read_curves("actual/figure1.csv") == read_curves("expected/figure1.csv")
