"""The MaskCut example: its normalized cut against SciPy, its IoU and its command."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage
from support.commands import call_main, get_user_error
from support.datasets import PHOTO_PATH, write_photos
from support.figures import read_csv_rows, read_svg_text

from examples.maskcut import (
    compute_fiedler_vector,
    compute_mean_iou,
    run_maskcut,
    select_foreground,
)

SCRIPT = "examples/maskcut.py"
THRESHOLD = 0.2


def make_random_keys(seed):
    """Return the keys of a 7 x 7 grid of patches, (49, 4)."""
    return torch.randn(49, 4, generator=torch.Generator().manual_seed(seed))


def compute_reference_eigenvector(keys):
    """Solve (D - W) x = lambda D x with SciPy, and return the second x as a 7 x 7 grid."""
    unit_keys = (keys / keys.norm(dim=1, keepdim=True)).double().numpy()
    W = np.where(unit_keys @ unit_keys.T > THRESHOLD, 1, 1e-5)
    D = np.diag(W.sum(axis=1))
    _, eigenvectors = linalg.eigh(D - W, D)
    return eigenvectors[:, 1].reshape(7, 7)


def select_reference_foreground(eigenvector):
    is_above_mean = eigenvector > eigenvector.mean()
    is_foreground = is_above_mean == is_above_mean.flat[abs(eigenvector).argmax()]
    corner_count = is_foreground[::6, ::6].sum()
    if corner_count >= 3:
        is_foreground = ~is_foreground

    components, _ = ndimage.label(is_foreground)
    distances = abs(eigenvector - eigenvector.mean())
    seed_index = np.where(is_foreground, distances, -1).argmax()
    return components == components.flat[seed_index]


def make_object_ids():
    """Return a 12 x 12 grid with one object of 12 patches and one of 25."""
    object_ids = torch.zeros(12, 12, dtype=torch.long)
    object_ids[1:4, 1:5] = 1
    object_ids[6:11, 5:10] = 2
    return object_ids


@pytest.mark.parametrize("seed", range(10))
def test_fiedler_vector_matches_scipy(seed):
    keys = make_random_keys(seed)
    expected = compute_reference_eigenvector(keys)

    actual = compute_fiedler_vector(keys, THRESHOLD)

    correlation = np.corrcoef(expected.ravel(), actual)[0, 1]
    assert abs(correlation) == pytest.approx(1)  # the sign and the scale are arbitrary


@pytest.mark.parametrize("seed", range(10))
def test_foreground_matches_scipy_connected_component(seed):
    keys = make_random_keys(seed)
    expected = select_reference_foreground(compute_reference_eigenvector(keys))

    actual = select_foreground(compute_fiedler_vector(keys, THRESHOLD).view(7, 7))

    assert np.array_equal(actual, expected)


def test_maskcut_recovers_synthetic_objects():
    object_ids = make_object_ids()
    keys = torch.eye(3)[object_ids] + 0.01 * torch.randn(12, 12, 3)
    upsampled_ids = object_ids.repeat_interleave(2, dim=0).repeat_interleave(2, dim=1)

    predicted_ids = run_maskcut(keys, THRESHOLD, max_objects=2)

    assert compute_mean_iou(predicted_ids, upsampled_ids) == 1


def test_mean_iou_of_merged_objects():
    object_ids = make_object_ids()
    merged_ids = (object_ids > 0).long()

    assert compute_mean_iou(merged_ids, object_ids) == pytest.approx((12 / 37 + 25 / 37) / 2)


def test_mean_iou_of_empty_prediction_is_zero():
    object_ids = make_object_ids()

    assert compute_mean_iou(torch.zeros_like(object_ids), object_ids) == 0


def test_every_readable_photo_is_segmented_and_rerun_removes_stale_pages(vit_run):
    photos_directory = write_photos(Path("photos"), 7)
    (photos_directory / "corrupt.png").write_text("not an image")

    output_directory = call_main(SCRIPT, vit_run, data=photos_directory, image_size=56, out="cut")

    rows = read_csv_rows(output_directory / "maskcut.csv")
    assert len({row["photo"] for row in rows}) == 7
    assert "6.png" in read_svg_text(output_directory / "maskcut-2.svg")

    (output_directory / "maskcut-1.png").touch()  # not a page name, so it must be kept

    call_main(SCRIPT, vit_run, data=photos_directory / "0.png", out="cut")

    png_names = {path.name for path in output_directory.glob("*.png")}
    assert png_names == {"maskcut.png", "maskcut-1.png"}


def test_scenes_report_mean_iou_of_box_baseline(vit_run):
    output_directory = call_main(SCRIPT, vit_run, scenes=3)

    rows = read_csv_rows(output_directory / "maskcut.csv")
    mean_iou = np.mean([float(row["box_overlap"]) for row in rows])
    assert 0 < mean_iou < 1
    assert f"{mean_iou:.3f}" in read_svg_text("runs/maskcut/maskcut.svg")


def test_text_model_is_rejected(bert_run):
    message = get_user_error(call_main, SCRIPT, bert_run)

    assert str(bert_run) in message


def test_image_size_with_too_many_patches_is_rejected(vit_run):
    message = get_user_error(call_main, SCRIPT, vit_run, image_size=700)

    assert "--image-size" in message


def test_data_and_scenes_are_mutually_exclusive():
    message = get_user_error(call_main, SCRIPT, "included:mae", scenes=1, data=PHOTO_PATH)

    assert "--data" in message
    assert "--scenes" in message
