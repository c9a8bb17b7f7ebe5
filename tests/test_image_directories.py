"""Inferring the splits and the classes of a directory of images, by the rules of docs/data.md.

Tests of errors use relative paths, because the name of `tmp_path` contains the test's parameters.
"""

import random
import shutil
import unicodedata
from pathlib import Path

import pytest
from support.commands import call_main, get_user_error, train
from support.datasets import find_integers, load_labeled_images, make_image_names, write_images

from bamboo.images.sources import load_image_splits

SPLIT_NAME_FORMATS = [
    "{}",
    "seg_{}",
    "{}_set",
    "{}set",
    "wiki.{}.raw",
    "{}2017",
    "My {} Data",
    "v2-{}-x",
]
SPLIT_SYNONYMS = {
    "train": ["train", "training"],
    "val": ["val", "valid", "validation", "dev"],
    "test": ["test", "testing"],
}


def test_bundled_dataset_has_disjoint_labeled_splits():
    splits = load_image_splits(None)
    classes = splits.assign_class_indices()

    train_images = {pixels.tobytes() for pixels in splits.train.items}
    validation_images = {pixels.tobytes() for pixels in splits.validation.items}
    assert len(splits.train) == 12_000
    assert len(splits.validation) == 2_000
    assert classes[splits.train.labels[0]] == "Ankle boot"
    assert train_images.isdisjoint(validation_images)


# Classes


@pytest.mark.parametrize(
    ("train_name", "validation_name"),
    [("train", "val"), ("Train", "TEST"), ("Training", "Testing")],
)
def test_class_missing_from_validation_does_not_shift_labels(tmp_path, train_name, validation_name):
    write_images(tmp_path, [f"{train_name}/{name}/x.png" for name in "abc"])
    write_images(tmp_path, [f"{validation_name}/{name}/x.PNG" for name in "bc"])

    splits = load_labeled_images(tmp_path)

    assert splits.validation.labels.tolist() == [1, 2]


def test_numeric_class_names_equal_their_labels(tmp_path):
    for split in ("train", "val"):
        write_images(tmp_path, [f"{split}/{label}/x.png" for label in range(12)])

    validation = load_labeled_images(tmp_path).validation

    expected = [int(Path(name).parent.name) for name in validation.get_names()]
    assert validation.labels.tolist() == expected


def test_classes_match_across_case_and_unicode_normalization(tmp_path):
    macos_name = unicodedata.normalize("NFD", "Café")
    write_images(tmp_path, ["train/café/x.png", "train/Dog/x.png", "train/$RECYCLE.BIN/x.png"])
    write_images(tmp_path, [f"val/{macos_name}/x.png", "val/dog/x.png"])

    validation = load_labeled_images(tmp_path).validation

    assert [validation.classes[label] for label in validation.labels] == ["café", "Dog"]


@pytest.mark.parametrize(
    "classes",
    [
        ("bullet_train", "test_tube"),
        ("bus", "train"),
        ("bus", "train", "test_tube"),
        ("trainer", "tester"),
        ("mask", "no_mask"),
        ("photos", "drawings"),
    ],
    ids="+".join,
)
def test_class_names_that_resemble_splits_or_roles_are_classes(tmp_path, classes):
    write_images(tmp_path, make_image_names(*classes))

    assert load_labeled_images(tmp_path).train.classes == sorted(classes)


@pytest.mark.parametrize("parent", ["", "train/"], ids=["unsplit", "train"])
@pytest.mark.parametrize(
    ("file_name", "byte_count"), [("scan.dcm", 0), ("photo.heic", 0), ("truncated.png", 200)]
)
def test_class_without_readable_image_is_rejected(parent, file_name, byte_count):
    root = write_images(Path("dataset"), make_image_names(f"{parent}a", f"{parent}b", count=10))
    load_labeled_images(root)
    png_bytes = (root / parent / "a/0.png").read_bytes()
    (root / parent / "owls").mkdir()
    (root / parent / "owls" / file_name).write_bytes(png_bytes[:byte_count])

    assert "owls" in get_user_error(load_labeled_images, root)


# Splits


@pytest.mark.parametrize("seed", range(40))
def test_split_spelling_and_wrapper_directories_do_not_change_dataset(tmp_path, seed):
    rng = random.Random(seed)
    classes = ["train", "test_tube", "bus"]
    if rng.randrange(2):
        classes.append("test")
    reference = tmp_path / "reference"
    for split in ("train", "val"):
        directories = [f"{split}/{name}" for name in classes]
        write_images(reference, make_image_names(*directories))

    name_format = rng.choice(SPLIT_NAME_FORMATS)
    change_case = rng.choice([str.lower, str.upper, str.title])
    outer_wrappers = rng.choices(["archive", "data", "test run"], k=rng.randrange(3))
    parent = Path(tmp_path, "variant", *outer_wrappers)
    for split, new_split in [("train", "train"), ("val", rng.choice(["val", "test"]))]:
        word = rng.choice(SPLIT_SYNONYMS[new_split])
        if name_format != "{}set":
            word = change_case(word)
        name = name_format.format(word)
        inner_wrappers = rng.choice([[], [name], ["images"]])
        shutil.copytree(reference / split, Path(parent, name, *inner_wrappers))
    (parent / "README.txt").touch()

    splits = load_labeled_images(tmp_path / "variant")

    assert splits.fingerprint == load_labeled_images(reference).fingerprint
    assert sorted(splits.train.classes) == sorted(classes)
    assert len(splits.train) == 4 * len(classes)
    assert len(splits.validation) == 4 * len(classes)


def test_wrapper_directory_beside_readme_preserves_splits(tmp_path):
    outer = tmp_path / "dataset"
    names = make_image_names("train/a", "train/b", "val/a", "val/b", count=1)
    inner = write_images(outer / "dataset", names)
    (outer / "README.txt").touch()

    assert load_labeled_images(outer).fingerprint == load_labeled_images(inner).fingerprint


def test_train_directory_beside_empty_directory_is_training_split(tmp_path):
    write_images(tmp_path, ["train/1.png", "train/2.png"])
    (tmp_path / "notes").mkdir()

    assert len(load_image_splits(str(tmp_path)).train) == 1


@pytest.mark.parametrize("test_directory", ["test", "test/unknown", "test/test"])
@pytest.mark.parametrize("load", [load_labeled_images, load_image_splits])
def test_unlabeled_test_split_is_skipped_and_counted(tmp_path, test_directory, load):
    write_images(tmp_path, make_image_names("train/a", "train/b", test_directory, count=10))

    splits = load(str(tmp_path))

    _, note = splits.summarize()
    assert len(splits.train) == 18
    assert len(splits.validation) == 2
    assert find_integers(note)[0] == 10
    assert f"{test_directory}/0.png" in note


# Files that are not data


def test_hidden_files_other_formats_and_symlink_cycles_are_ignored(tmp_path):
    expected = ["a b/é.png", "猫/deep/x.jpg"]
    write_images(tmp_path, [*expected, ".cache/x.png", "__MACOSX/x.png", "猫/._x.jpg"])
    (tmp_path / "empty").mkdir()
    (tmp_path / "a b" / "notes.txt").write_text("not an image")
    (tmp_path / "a b" / "cycle").symlink_to(tmp_path)

    splits = load_labeled_images(tmp_path)

    assert splits.train.classes == ["a b", "猫"]
    assert sorted(splits.train.get_names() + splits.validation.get_names()) == expected


def test_outputs_written_into_dataset_directory_are_ignored(tmp_path):
    root = write_images(tmp_path / "dataset", make_image_names("a", "b", count=10))
    expected_fingerprint = load_labeled_images(root).fingerprint

    run = train("pretrain_mae.py", root / "runs" / "mae", data=root)
    call_main("analyze.py", "figure1", run, data=root, out=root)

    splits = load_labeled_images(root)
    assert splits.fingerprint == expected_fingerprint
    assert len(splits.summarize()) == 1


# Invalid layouts


@pytest.mark.parametrize(
    ("names", "missing_names"),
    [
        pytest.param([], ["x.png", "y.png"], id="empty"),
        pytest.param(["x.png"], ["y.png"], id="one-image"),
        pytest.param(["val/a/x.png"], ["train/a/x.png"], id="validation-only"),
    ],
)
def test_directory_without_training_images_is_rejected(names, missing_names):
    root = Path("my-photos")
    root.mkdir()
    write_images(root, names)

    assert "my-photos" in get_user_error(load_image_splits, str(root))

    write_images(root, missing_names)
    assert len(load_image_splits(str(root)).train) == 1


@pytest.mark.parametrize(
    ("invalid_directories", "valid_directories", "expected_names"),
    [
        pytest.param(
            ["images", "annotations/trimaps"],
            ["images"],
            ["images", "annotations"],
            id="images-and-annotations",
        ),
        pytest.param(
            ["JPEGImages", "SegmentationClass"],
            ["JPEGImages"],
            ["JPEGImages", "SegmentationClass"],
            id="pascal-voc",
        ),
        pytest.param(
            ["train/images", "train/masks", "val/images", "val/masks"],
            ["train/images", "val/images"],
            ["invalid/train", "masks"],
            id="masks-inside-splits",
        ),
        pytest.param(
            ["cat/train", "cat/test", "dog/train", "dog/test"],
            ["train/cat", "test/cat", "train/dog", "test/dog"],
            ["invalid/cat"],
            id="splits-inside-classes",
        ),
        pytest.param(
            ["a", "b", "test"],
            ["a", "b", "c"],
            ["a, b, test"],
            id="test-split-among-classes",
        ),
        pytest.param(
            ["train/a", "train/b", "holdout/a", "holdout/b"],
            ["train/a", "train/b", "val/a", "val/b"],
            ["holdout, train"],
            id="unknown-split-name",
        ),
        pytest.param(
            ["train_cats", "test_cats", "train_dogs", "test_dogs"],
            ["train_cats", "test_cats"],
            ["train_cats", "test_cats", "train_dogs", "test_dogs"],
            id="two-datasets",
        ),
    ],
)
@pytest.mark.parametrize("load", [load_labeled_images, load_image_splits])
def test_ambiguous_layout_is_rejected_with_or_without_labels(
    invalid_directories, valid_directories, expected_names, load
):
    write_images(Path("invalid"), make_image_names(*invalid_directories))
    write_images(Path("corrected"), make_image_names(*valid_directories))

    message = get_user_error(load, "invalid")

    for name in expected_names:
        assert name in message
    assert len(load_image_splits("corrected").train) > 0


@pytest.mark.parametrize(
    ("invalid_names", "valid_names", "expected_name"),
    [
        pytest.param(["x.png", "x.bmp"], ["a/x.png", "b/x.bmp"], "invalid/x.", id="no-classes"),
        pytest.param(["owl/x.png", "owl/y.png"], ["owl/x.png", "b/y.png"], "'owl'", id="one-class"),
        pytest.param(
            ["train/a/x.png", "train/b/x.png", "val/x.png"],
            ["train/a/x.png", "train/b/x.png", "val/a/x.png"],
            "invalid/val/x.png",
            id="unlabeled-validation-image",
        ),
        pytest.param(
            ["train/a/x.png", "train/b/x.png", "val/b/x.png", "val/owl/x.png"],
            ["train/a/x.png", "train/b/x.png", "val/b/x.png", "val/a/x.png"],
            "'owl'",
            id="unknown-validation-class",
        ),
        pytest.param(
            make_image_names("color/a", "color/b", "gray/a", "gray/b"),
            make_image_names("color/a", "color/b"),
            "color, gray",
            id="parallel-class-trees",
        ),
    ],
)
def test_invalid_labels_are_rejected_only_for_classification(
    invalid_names, valid_names, expected_name
):
    write_images(Path("invalid"), invalid_names)
    write_images(Path("corrected"), valid_names)

    assert expected_name in get_user_error(load_labeled_images, "invalid")
    assert len(load_image_splits("invalid").train) > 0
    assert len(load_labeled_images("corrected").train.classes) == 2


def test_parallel_class_trees_inside_train_are_classes(tmp_path):
    write_images(tmp_path / "train", make_image_names("color/a", "color/b", "gray/a", "gray/b"))

    assert load_labeled_images(tmp_path).train.classes == ["color", "gray"]
