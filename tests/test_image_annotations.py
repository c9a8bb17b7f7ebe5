"""Image labels and splits that come from a table of file names."""

from pathlib import Path

import pytest
from support.commands import get_user_error
from support.datasets import (
    find_integers,
    get_class_by_file_name,
    load_labeled_images,
    make_image_names,
    write_images,
    write_table,
)

from bamboo.images.sources import load_image_splits

ROOT_DIRECTORY = Path("dataset")  # relative, so that an error's only digits are its own


@pytest.mark.parametrize(
    ("table_name", "header", "row_format"),
    [
        pytest.param("train.csv", "id,label", "{index},{label}", id="file-stems"),
        pytest.param(
            "trainLabels.csv",
            "\ufeffMy leaves\r\n\r\nimage;Species\r",
            "{index}.png;{label}\r",
            id="spreadsheet-export",
        ),
        pytest.param(
            "labels.tsv",
            "width\tClass\tpath",
            "7\t{label}\tdata\\train\\{index}.png",
            id="windows-paths",
        ),
        pytest.param("train/annotations.txt", "", "{index}.png {label} 0 0", id="no-header"),
    ],
)
def test_table_labels_images_and_unlisted_image_is_counted(table_name, header, row_format):
    root = write_images(ROOT_DIRECTORY, make_image_names("train", count=31))
    write_images(root, make_image_names("test"))
    rows = [row_format.format(index=index, label=index % 3) for index in range(30)]
    (root / table_name).write_text("\n".join([header, *rows]), "utf-8", newline="")
    (root / "sample_submission.csv").write_text("id,label\n0,0\n1,1\n")

    splits = load_labeled_images(root)

    actual = get_class_by_file_name(splits.train) | get_class_by_file_name(splits.validation)
    assert actual == {f"{index}.png": str(index % 3) for index in range(30)}
    assert len(splits.validation) == 3
    note = splits.summarize()[1]
    assert find_integers(note)[0] == 1
    assert "train/30.png" in note


def test_table_names_assign_splits():
    root = write_images(ROOT_DIRECTORY, make_image_names("images", count=9))
    rows = [(index, "ab"[index % 2]) for index in range(9)]
    write_table(root / "train.csv", rows[:5], header=["file", "kind"])
    write_table(root / "val.csv", rows[5:], header=["file", "kind"])

    validation = load_labeled_images(root).validation

    expected = {"5.png": "b", "6.png": "a", "7.png": "b", "8.png": "a"}
    assert get_class_by_file_name(validation) == expected


@pytest.mark.parametrize("has_class_directories", [False, True], ids=["flat", "class-directories"])
def test_split_column_assigns_splits(has_class_directories):
    rows = []
    for index in range(8):
        stem = f"x{index}"
        label = "ab"[index % 2]
        split = "test" if index > 5 else "train"
        if has_class_directories:
            write_images(ROOT_DIRECTORY, [f"{label}/{stem}.png"])
            rows.append([stem, split])
        else:
            write_images(ROOT_DIRECTORY, [f"{stem}.png"])
            rows.append([stem, label, split])
    header = ["id", "part"] if has_class_directories else ["id", "kind", "part"]
    write_table(ROOT_DIRECTORY / "all.csv", rows, header)

    validation = load_labeled_images(ROOT_DIRECTORY).validation

    assert get_class_by_file_name(validation) == {"x6.png": "a", "x7.png": "b"}


def test_tiny_imagenet_layout_combines_class_directories_and_table():
    names = make_image_names("train/a/images", "train/b/images", "val/images", "test/images")
    root = write_images(ROOT_DIRECTORY, names)
    lines = [f"{index}.png\t{label}\t0\t0\n" for index, label in enumerate("baba")]
    (root / "val/val_annotations.txt").write_text("".join(lines))

    assert load_labeled_images(root).validation.labels.tolist() == [1, 0, 1, 0]


def write_indexed_table(header):
    """Write ten images, and a table whose row index also matches their stems, in reverse order."""
    write_images(ROOT_DIRECTORY, make_image_names("train", count=10))
    rows = zip(range(10), reversed(range(10)), "bbbbbaaaaa", strict=True)
    write_table(ROOT_DIRECTORY / "train.csv", rows, header)


@pytest.mark.parametrize("index_header", ["", "Unnamed: 0"], ids=["empty", "unnamed"])
def test_pandas_index_is_not_file_name_column(index_header):
    write_indexed_table([index_header, "id", "kind"])

    splits = load_labeled_images(ROOT_DIRECTORY)

    expected = {f"{index}.png": label for index, label in enumerate("aaaaabbbbb")}
    assert get_class_by_file_name(splits.train + splits.validation) == expected


def test_two_candidate_file_name_columns_are_rejected():
    write_indexed_table(["row", "id", "label"])

    message = get_user_error(load_labeled_images, ROOT_DIRECTORY)

    assert "train.csv" in message
    assert find_integers(message) == [1, 2]  # the two columns


@pytest.mark.parametrize(
    ("invalid_table", "valid_table", "expected_values"),
    [
        pytest.param("id,x,y\n0,a,b\n1,c,d\n", "id,label,y\n0,a,b\n1,c,d\n", [], id="no-label"),
        pytest.param(
            "id,label\n0,a\n0,b\n",
            "id,label\n0,a\n1,b\n",
            ["images/0.png", "'a'", "'b'"],
            id="conflicting-labels",
        ),
        pytest.param(
            "id,label\n0,a\n1,b\n2,a b\n",
            "id,label\n0,a\n1,b\n2,a c\n",
            ["'a b'"],
            id="multi-label",
        ),
    ],
)
def test_invalid_table_is_rejected_only_for_classification(
    invalid_table, valid_table, expected_values
):
    root = write_images(ROOT_DIRECTORY, make_image_names("images"))
    (root / "train.csv").write_text(invalid_table)

    message = get_user_error(load_labeled_images, root)

    for value in ["train.csv", *expected_values]:
        assert value in message
    assert len(load_image_splits(str(root)).train) > 0

    (root / "train.csv").write_text(valid_table)
    assert len(load_labeled_images(root).train) > 0


def test_table_that_contradicts_class_directories_is_rejected():
    root = write_images(ROOT_DIRECTORY, [f"kind_{index // 4}/x{index}.png" for index in range(8)])
    contradicting_rows = [(f"x{index}", index % 2) for index in range(8)]
    write_table(root / "meta.csv", contradicting_rows, header=["id", "label"])

    assert "meta.csv" in get_user_error(load_labeled_images, root)

    consistent_rows = [(f"x{index}", index // 4) for index in range(8)]
    write_table(root / "meta.csv", consistent_rows, header=["id", "label"])
    assert load_labeled_images(root).train.classes == ["kind_0", "kind_1"]


def test_shard_directories_beside_ambiguous_table_are_not_classes():
    names = [f"skin_part_{index // 4}/x{index}.png" for index in range(8)]
    root = write_images(ROOT_DIRECTORY, names)
    rows = [(f"x{index}", index % 2, 9) for index in range(8)]
    write_table(root / "meta.csv", rows, header=["id", "dx", "age"])

    message = get_user_error(load_labeled_images, root)

    assert "skin_part_0, skin_part_1" in message
    assert "meta.csv" in message


def write_table_with_missing_images(last_row):
    """Write four images, and a table whose lines 6 to 8 name others. `last_row` is line 9."""
    write_images(ROOT_DIRECTORY, make_image_names("images", count=4))
    rows = [(index, "ab"[index % 2]) for index in range(7)]
    write_table(ROOT_DIRECTORY / "labels.csv", [*rows, last_row], header=["id", "label"])


def test_rows_without_image_are_counted():
    write_table_with_missing_images(last_row=(7, "a"))

    note = load_labeled_images(ROOT_DIRECTORY).summarize()[1]

    assert "labels.csv" in note
    assert find_integers(note) == [4, 6, 7, 8]  # the count, then the first three lines


def test_table_class_without_any_image_is_rejected():
    write_table_with_missing_images(last_row=(7, "owl"))

    message = get_user_error(load_labeled_images, ROOT_DIRECTORY)

    assert "labels.csv" in message
    assert "owl" in message
