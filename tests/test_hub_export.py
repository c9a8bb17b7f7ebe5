"""The export command: its output runs in transformers, and loads back into Bamboo unchanged."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from support.commands import call_main, get_user_error, train
from support.datasets import write_table
from support.hub_models import (
    assert_preprocessing_matches,
    load_pretrained_mae,
    save_model_with_preprocessor,
    save_random_model,
)
from support.runs import read_result

import bamboo
from bamboo.checkpoint import load_checkpoint
from bamboo.pretrained import open_checkpoint


def export(model, out="exported"):
    call_main("bamboo/commands/export.py", model, out=out)


def load_export_strictly(model_class):
    """Load the export in transformers, with no missing, unexpected or mismatched tensor."""
    model, loading_info = model_class.from_pretrained("exported", output_loading_info=True)
    assert not any(loading_info.values())
    return model


def assert_export_round_trips(run_directory, field_names):
    actual = open_checkpoint("exported")
    expected = load_checkpoint(run_directory / "checkpoint.pt")
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    for name in field_names:
        assert getattr(actual, name) == getattr(expected, name), name
    np.testing.assert_array_equal(
        actual.data_record.unlabeled_hashes, expected.data_record.unlabeled_hashes
    )


def finetune_on_table(init, labels):
    rows = []
    for index in range(60):
        filler = "and " * (index % 7)
        rows.append([f"the world {filler} peace {index}", labels[index % 2]])
    write_table("texts.csv", rows, header=["line", "y"])
    flags = {"data": "texts.csv", "text_columns": "line", "label_column": "y", "pool": "class"}
    flags |= {"depth": None, "width": None}
    return train("finetune.py", Path("finetuned"), init=init, **flags)


def assert_export_evaluates_like(run_directory):
    """The export must know its columns, and which rows it was trained on."""
    output_directory = call_main("finetune.py", init="exported", data="texts.csv", eval_only=True)
    actual = read_result(output_directory)
    expected = read_result(run_directory)
    assert actual["examples"] == expected["examples"]
    assert actual["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)


@torch.no_grad()
def test_exported_mae_has_same_loss_and_preprocessing_in_transformers(mae_run, tmp_path):
    images = torch.randn(3, 1, 28, 28)
    noise = torch.rand(3, 16)

    export(mae_run)

    actual = load_export_strictly(hf.AutoModelForPreTraining)(images, noise=noise).loss
    expected = load_pretrained_mae(mae_run)(images, noise).mean()
    torch.testing.assert_close(actual, expected)
    processor = hf.AutoImageProcessor.from_pretrained("exported")
    assert_preprocessing_matches(str(mae_run), processor, tmp_path / "photos")


def test_exported_mae_round_trips(mae_run):
    export(mae_run)

    assert_export_round_trips(mae_run, ["config", "image", "decoder", "objective"])


@pytest.mark.parametrize(
    "flags", [{}, {"pool": "class"}, {"probe": True}], ids=["mean-pool", "class-pool", "probe"]
)
def test_exported_image_classifier_has_same_loss(images_path, vit_run, flags, tmp_path):
    run = train("finetune.py", tmp_path / "run", data=images_path, init=vit_run, steps=20, **flags)
    with np.load(images_path) as arrays:
        images = [Image.fromarray(pixels) for pixels in arrays["val_images"]]
        labels = torch.tensor(arrays["val_labels"]).long()

    export(run)

    expected_loss = pytest.approx(read_result(run)["val_loss"], rel=1e-4)
    model = load_export_strictly(hf.AutoModelForImageClassification)
    inputs = hf.AutoImageProcessor.from_pretrained("exported")(images, return_tensors="pt")
    assert model(**inputs, labels=labels).loss.item() == expected_loss
    evaluation = call_main(
        "finetune.py", init="exported", data=images_path, eval_only=True, device="cpu"
    )
    assert read_result(evaluation)["val_loss"] == expected_loss


@pytest.mark.parametrize(
    "flags",
    [{}, {"next_sentence": True}, {"objective": "causal"}],
    ids=["masked", "next-sentence", "causal"],
)
def test_exported_language_model_round_trips(corpus_path, flags, tmp_path):
    run = train("pretrain_bert.py", tmp_path / "run", data=corpus_path, vocabulary=500, **flags)

    export(run)

    assert_export_round_trips(run, ["kind", "origin", "config", "text"])
    assert bamboo.load("exported").tokens("The world") == bamboo.load(run).tokens("The world")


def test_exported_causal_model_continues_prompt_and_stops():
    Path("documents.jsonl").write_text('{"text": "फूल फल कुल कल"}\n' * 300, "utf-8")
    flags = {"objective": "causal", "length": 16, "steps": 100, "depth": 1, "width": 32}
    run = train("pretrain_bert.py", Path("run"), data="documents.jsonl", **flags)

    export(run)

    tokenizer = hf.AutoTokenizer.from_pretrained("exported")
    model = hf.AutoModelForCausalLM.from_pretrained("exported")
    output_ids = model.generate(**tokenizer("फूल फल", return_tensors="pt"))
    assert tokenizer.decode(output_ids[0]) == "[CLS] फूल फल कुल कल [SEP]"
    assert bamboo.load(run).predict("फूल फल")[0][0] == "कुल"


@pytest.mark.parametrize("is_pretrained", [True, False], ids=["added-token", "learned"])
def test_exported_classifier_tokenizes_as_in_training(bert_run, is_pretrained):
    init = bert_run
    if is_pretrained:
        init = "model"
        save_model_with_preprocessor("bert")
        Path("model/added_tokens.json").write_text('{"[unused0]": 61}')
    run = finetune_on_table(init, labels=["yes", "no"])
    texts = ["Thé [unused0] [SEP] world", "peace"]

    export(run)

    actual = hf.AutoTokenizer.from_pretrained("exported")(*texts)
    expected = bamboo.load(run).make_classifier_dataset([texts])[[0]].inputs[0]
    assert [actual.input_ids, actual.token_type_ids] == expected.T.tolist()


def test_exported_text_classifier_has_same_predictions_and_loss(bert_run):
    run = finetune_on_table(bert_run, labels=["yes", "no"])

    export(run)

    assert bamboo.load("exported").predict("the world") == bamboo.load(run).predict("the world")
    assert_export_evaluates_like(run)


def test_exported_regression_model_predicts_in_label_units(bert_run):
    run = finetune_on_table(bert_run, labels=[1000.5, 3000.5])

    export(run)

    expected = pytest.approx(bamboo.load(run).predict("the world"), rel=1e-5)
    pipeline = hf.pipeline("text-classification", "exported", function_to_apply="none")
    assert pipeline("the world")[0]["score"] == expected
    assert bamboo.load("exported").predict("the world") == expected
    assert_export_evaluates_like(run)


def test_export_rejects_post_ln_vit(images_path, tmp_path):
    first_run = train("train_vit.py", tmp_path / "first", data=images_path, norm="post", steps=0)
    second_run = train("train_vit.py", tmp_path / "second", data=images_path, norm="pre", steps=0)

    assert "post" in get_user_error(export, first_run)
    export(second_run)


def test_export_rejects_layer_that_transformers_lacks(images_path):
    save_random_model("clip")
    call_main("finetune.py", init="model", data=images_path, steps=0, out="finetuned")

    assert "encoder.input_norm" in get_user_error(export, "finetuned")


def test_export_does_not_write_to_nonempty_directory(vit_run):
    existing_path = Path("exported/config.json")
    existing_path.parent.mkdir()
    existing_path.write_text("existing")

    message = get_user_error(export, vit_run)

    assert "--out" in message
    assert list(existing_path.parent.iterdir()) == [existing_path]
    assert existing_path.read_text() == "existing"


@pytest.mark.parametrize(
    ("kind", "save_model"),
    [
        pytest.param("gpt2", save_model_with_preprocessor, id="gpt2"),
        pytest.param("opt", save_model_with_preprocessor, id="opt"),
        pytest.param("bert", save_random_model, id="bert-without-vocabulary"),
        pytest.param("clip", save_model_with_preprocessor, id="clip"),
        pytest.param("vit-encoder", save_model_with_preprocessor, id="vit-without-head"),
    ],
)
def test_rejected_export_writes_no_files(kind, save_model):
    save_model(kind)

    assert get_user_error(export, "model")
    assert not Path("exported").exists()
