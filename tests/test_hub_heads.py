"""The heads of fine-tuned Hub models: their predictions, and matching their labels to a dataset."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from support.commands import ROOT, call_main, get_user_error
from support.datasets import PHOTO_PATH, make_image_names, write_images
from support.hub_models import (
    MODEL_SHAPE,
    REAL_VIT,
    TEXT_MODEL_CONFIG,
    save_random_model,
    write_vocabulary,
)
from support.runs import randomize_parameters, read_result

import bamboo

TEXTS = ["a b", "c d e", "f", "g h", "i j k", "l m"]
TABBY_CAT_INDEX = 281  # in ImageNet; its WordNet id is n02123045


def save_finetuned_bert(labels, model_class=hf.BertForSequenceClassification, **config_options):
    """Save a random BERT with `labels`, and return a function from one input to its logits."""
    config = hf.BertConfig(
        **TEXT_MODEL_CONFIG, intermediate_size=9, id2label=dict(enumerate(labels)), **config_options
    )
    model = randomize_parameters(model_class(config).eval(), 0.5)
    model.save_pretrained("model")
    write_vocabulary("model")
    tokenizer = hf.AutoTokenizer.from_pretrained("model")

    @torch.no_grad()
    def compute_logits(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits[0]

    return compute_logits


def save_constant_vit(predicted_index, labels):
    """Save a ViT with `labels` that predicts `predicted_index` for every image."""
    model = save_random_model("vit")
    model.classifier = torch.nn.Linear(MODEL_SHAPE["hidden_size"], len(labels))
    model.classifier.bias.data[predicted_index] = 1e3
    model.config.id2label = dict(enumerate(labels))
    model.save_pretrained("model")


def make_placeholder_labels(count):
    return [f"LABEL_{index}" for index in range(count)]


def write_class_directories(image_counts):
    for class_name, count in image_counts.items():
        write_images(Path("data"), make_image_names(f"val/{class_name}", count=count))


def write_sst2(labels):
    rows = [f"{text}\t{label}\n" for text, label in zip(TEXTS, labels, strict=True)]
    Path("SST-2").mkdir()
    Path("SST-2/dev.tsv").write_text("sentence\tlabel\n" + "".join(rows))
    Path("SST-2/train.tsv").write_text("sentence\tlabel\n" + "".join(f"z {row}" for row in rows))


def evaluate_score(init="model", **flags):
    output_directory = call_main("finetune.py", init=init, eval_only=True, **flags)
    return read_result(output_directory)["score"]


@pytest.mark.parametrize(
    ("labels", "problem_type", "to_probabilities"),
    [
        (["x", "y", "z"], None, lambda logits: logits.softmax(dim=0)),
        (["x", "y"], "multi_label_classification", torch.sigmoid),
    ],
    ids=["single-label", "multi-label"],
)
def test_sequence_classifier_matches_transformers(labels, problem_type, to_probabilities):
    compute_logits = save_finetuned_bert(labels, problem_type=problem_type)

    actual = dict(bamboo.load("model").predict(("a b", "c")))

    probabilities = to_probabilities(compute_logits("a b", "c"))
    expected = dict(zip(labels, probabilities.tolist(), strict=True))
    assert actual == pytest.approx(expected, abs=1e-5)


def test_regression_head_matches_transformers():
    compute_logits = save_finetuned_bert(["LABEL_0"])

    actual = bamboo.load("model").predict("a b")

    assert actual == pytest.approx(compute_logits("a b").item(), abs=1e-5)


def test_token_classifier_matches_transformers():
    tags = ["O", "PER", "LOC"]
    compute_logits = save_finetuned_bert(tags, hf.BertForTokenClassification)

    actual = [tag for tag, _ in bamboo.load("model").predict("a b c d e")]

    expected = [tags[index] for index in compute_logits("a b c d e").argmax(dim=1)]
    assert actual == expected


def test_predict_command_rejects_token_classifier():
    tags = ["O", "PER", "LOC"]
    save_finetuned_bert(tags, hf.BertForSequenceClassification)
    call_main("bamboo/commands/predict.py", "model", "a b")

    save_finetuned_bert(tags, hf.BertForTokenClassification)
    Path("model").rename("my-tagger")

    message = get_user_error(call_main, "bamboo/commands/predict.py", "my-tagger", "a b")
    assert "my-tagger" in message


@pytest.mark.parametrize("flags", [{"eval_only": True}, {"steps": 0}], ids=["evaluate", "finetune"])
@pytest.mark.parametrize(
    ("labels", "output_order"),
    [(["POSITIVE", "NEGATIVE"], [1, 0]), (["LABEL_0", "LABEL_1"], [0, 1])],
    ids=["named", "unnamed"],
)
def test_head_is_kept_and_reordered_to_glue_labels(labels, output_order, flags):
    compute_logits = save_finetuned_bert(labels)
    logits = torch.stack([compute_logits(text) for text in TEXTS])[:, output_order]
    targets = logits.argmax(dim=1)
    write_sst2(targets.tolist())

    output_directory = call_main(
        "finetune.py", init="model", task="sst-2", data=".", device="cpu", **flags
    )

    result = read_result(output_directory)
    assert result["score"] == 100
    assert result["val_loss"] == pytest.approx(F.cross_entropy(logits, targets).item(), abs=1e-4)


def test_evaluation_rejects_head_with_other_labels():
    save_finetuned_bert(["spam", "ham"])
    write_sst2([0, 1, 0, 1, 0, 1])

    message = get_user_error(evaluate_score, task="sst-2", data=".")

    assert "spam" in message
    assert "ham" in message


@pytest.mark.parametrize(
    ("labels", "predicted_index", "image_counts", "expected_score"),
    [
        pytest.param(
            make_placeholder_labels(1000),
            TABBY_CAT_INDEX,
            {"n01440764": 1, "n02123045": 3},
            75,
            id="wordnet-ids",
        ),
        # Lexicographic order, as in torchvision: a10 has the index 1.
        pytest.param(make_placeholder_labels(3), 1, {"a1": 1, "a10": 2, "a2": 7}, 20, id="sorted"),
        pytest.param(make_placeholder_labels(3), 1, {"1": 2, "2": 3}, 40, id="class-indices"),
        pytest.param(["dog", "cat"], 0, {"Cat": 1, "Dog": 3}, 75, id="case-insensitive-names"),
    ],
)
def test_class_directories_map_to_outputs(labels, predicted_index, image_counts, expected_score):
    save_constant_vit(predicted_index, labels)
    write_class_directories(image_counts)

    assert evaluate_score(data="data") == expected_score


@pytest.mark.parametrize(
    ("labels", "class_names"),
    [
        pytest.param(make_placeholder_labels(1000), ["n00000001", "n01440764"], id="unknown-id"),
        pytest.param(make_placeholder_labels(3), ["a1", "a2"], id="too-few-to-sort"),
        pytest.param(["dog", "cat"], ["beetle", "wasp"], id="other-names"),
    ],
)
def test_unmatched_class_directory_is_rejected(labels, class_names):
    save_constant_vit(0, labels)
    write_class_directories(dict.fromkeys(class_names, 1))

    assert class_names[0] in get_user_error(evaluate_score, data="data")


def test_bundled_imagenet_ids_match_timm():
    actual = (ROOT / "bamboo/data/imagenet-ids.txt").read_text().split()

    assert actual == timm.data.ImageNetInfo().label_names()


@pytest.mark.download
def test_real_vit_accuracy_on_imagenet_directories_matches_transformers():
    photo_names = {"n07920052": "coffee", "n03773504": "rocket", "n01440764": "cat"}
    pipeline = hf.pipeline("image-classification", REAL_VIT)
    wordnet_ids = timm.data.ImageNetInfo().label_names()
    correct_count = 0
    for wordnet_id, photo_name in photo_names.items():
        image_path = Path("val", wordnet_id, "0.jpg")
        image_path.parent.mkdir(parents=True)
        shutil.copy(PHOTO_PATH.with_stem(photo_name), image_path)
        label = pipeline(str(image_path))[0]["label"]
        correct_count += wordnet_ids[pipeline.model.config.label2id[label]] == wordnet_id

    score = evaluate_score(init=REAL_VIT, data="val")

    assert correct_count > 0
    assert score == pytest.approx(100 * correct_count / len(photo_names))
