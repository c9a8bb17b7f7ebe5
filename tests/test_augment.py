"""The image augmentations, compared with timm's."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps
from scipy.stats import ks_2samp
from timm.data import Mixup, auto_augment, create_transform, rand_augment_transform
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation

from bamboo.images.augment import (
    RANDAUGMENT_OPERATIONS,
    apply_cutmix,
    apply_randaugment,
    erase_random_box,
    mix_batch,
    random_resized_crop,
    sample_crop_box,
)
from bamboo.images.preprocessing import center_crop, make_imagenet_config

FILL_COLOR = (124, 116, 104)
TIMM_HPARAMS = {"img_mean": FILL_COLOR, "interpolation": Image.Resampling.BICUBIC}
CROP_AREA_RANGE = (0.08, 1)


def make_image(width=40, height=30, blur_radius=1):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(blur_radius))


def compute_absolute_error(first_image, second_image):
    return np.abs(np.array(first_image, int) - np.array(second_image, int))


def assert_same_distribution(actual, expected):
    """Apply the two-sample Kolmogorov-Smirnov test."""
    assert ks_2samp(actual, expected).pvalue > 1e-3


def get_operation_name(timm_operation):
    return timm_operation.name.removesuffix("Increasing").removesuffix("Rel")


@pytest.fixture(autouse=True)
def seed_global_generators():
    random.seed(1)
    np.random.seed(1)


@pytest.fixture(autouse=True)
def allow_zero_bit_posterize(monkeypatch):
    """At magnitude 10, timm posterizes to 0 bits, which Pillow rejects."""
    original_posterize = ImageOps.posterize

    def posterize(image, bits):
        if bits == 0:
            return Image.new("RGB", image.size)
        return original_posterize(image, bits)

    monkeypatch.setattr(ImageOps, "posterize", posterize)


@pytest.mark.parametrize("magnitude", [3, 8.7, 10])
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
def test_randaugment_operations_match_timm(magnitude, sign):
    timm_operations = rand_augment_transform("rand-m9-inc1", TIMM_HPARAMS).ops
    assert sorted(map(get_operation_name, timm_operations)) == sorted(RANDAUGMENT_OPERATIONS)

    for timm_operation in timm_operations:
        name = get_operation_name(timm_operation)
        timm_operation.magnitude = magnitude
        timm_operation.prob = 1
        with patch.object(auto_augment, "_randomly_negate", lambda value: sign * value):
            expected = timm_operation(make_image())

        actual = RANDAUGMENT_OPERATIONS[name](make_image(), sign * magnitude / 10, FILL_COLOR)

        assert compute_absolute_error(actual, expected).max() <= 1, name


def test_randaugment_distortion_distribution_matches_timm():
    image = make_image(16, 16)
    rng = random.Random(0)
    timm_transform = rand_augment_transform("rand-m9-mstd0.5-inc1", TIMM_HPARAMS)

    actual = []
    expected = []
    for _ in range(4000):
        augmented = apply_randaugment(np.array(image), 9, FILL_COLOR, rng)
        actual.append(compute_absolute_error(augmented, image).mean())
        expected.append(compute_absolute_error(timm_transform(image), image).mean())

    assert_same_distribution(actual, expected)


@pytest.mark.parametrize("size", [(500, 375), (100, 900)], ids=["landscape", "elongated"])
def test_crop_box_distribution_matches_timm(size):
    image = Image.new("L", size)
    rng = random.Random(0)
    sample_timm_box = RandomResizedCropAndInterpolation.get_params

    actual = []
    expected = []
    for _ in range(3000):
        left, top, right, bottom = sample_crop_box(*size, CROP_AREA_RANGE, rng)
        actual.append((top, left, bottom - top, right - left))
        expected.append(sample_timm_box(image, CROP_AREA_RANGE, (3 / 4, 4 / 3)))

    for column in range(4):
        assert_same_distribution(np.array(actual)[:, column], np.array(expected)[:, column])


@pytest.mark.parametrize(("mode", "size"), [("RGB", 24), ("RGB", 224), ("L", 32)])
def test_random_resized_crop_matches_pillow(mode, size):
    image = make_image(150, 110).convert(mode)
    pixels = np.atleast_3d(image)
    for seed in range(10):
        box = sample_crop_box(150, 110, CROP_AREA_RANGE, random.Random(seed))
        expected = image.crop(box).resize((size, size), Image.Resampling.BICUBIC)

        actual = random_resized_crop(pixels, size, CROP_AREA_RANGE, random.Random(seed))

        assert compute_absolute_error(actual, np.atleast_3d(expected)).max() <= 2


def test_center_crop_matches_timm():
    image = make_image(768, 512, blur_radius=3)
    timm_transform = create_transform(224, interpolation="bicubic", crop_pct=0.875, normalize=False)
    expected = timm_transform(image).permute(1, 2, 0).numpy()

    actual = center_crop(image, make_imagenet_config(224, 16))

    assert compute_absolute_error(actual, expected).max() <= 1


def test_random_erasing_distribution_matches_timm():
    def measure_areas(images):
        return (images != 0).sum(dim=(1, 2, 3))

    def measure_heights(images):
        return (images != 0).any(dim=3).sum(dim=(1, 2))

    rng = random.Random(0)
    timm_erasing = RandomErasing(1.0, mode="pixel", device="cpu")
    expected = torch.stack([timm_erasing(torch.zeros(3, 32, 32)) for _ in range(2000)])

    actual = torch.zeros(2000, 3, 32, 32)
    for image in actual:
        erase_random_box(image, rng.getrandbits(32))

    assert_same_distribution(measure_areas(actual), measure_areas(expected))
    assert_same_distribution(measure_heights(actual), measure_heights(expected))
    assert actual[actual != 0].std() == pytest.approx(1, abs=0.01)


def test_mixup_and_label_smoothing_loss_match_timm():
    images = torch.randn(6, 3, 8, 8)
    labels = torch.arange(6)
    logits = torch.randn(6, 7)
    timm_mixup = Mixup(0.8, label_smoothing=0.1, num_classes=7)
    with patch("numpy.random.beta", return_value=0.3):
        expected_images, smoothed_targets = timm_mixup(images.clone(), labels)
    expected_loss = -(smoothed_targets * logits.log_softmax(dim=1)).sum(dim=1).mean()

    with patch("random.betavariate", return_value=0.3):
        one_hot = torch.eye(7)[labels]
        actual_images, targets = mix_batch(images, one_hot, mixup=0.8, cutmix=0, rng=random)
    actual_loss = F.cross_entropy(logits, targets, label_smoothing=0.1)

    torch.testing.assert_close(actual_images, expected_images)
    torch.testing.assert_close(actual_loss, expected_loss)


def test_mixing_weight_distribution_matches_timm():
    images = torch.zeros(2, 1, 32, 32)
    timm_mixup = Mixup(0.8, 1.0, label_smoothing=0, num_classes=2)

    actual = []
    expected = []
    for _ in range(3000):
        _, targets = mix_batch(images, torch.eye(2), mixup=0.8, cutmix=1.0, rng=random)
        actual.append(targets[0, 0])
        _, timm_targets = timm_mixup(images, torch.arange(2))
        expected.append(timm_targets[0, 0])

    assert_same_distribution(actual, expected)


def test_cutmix_corrected_weight_distribution_matches_timm():
    images = torch.zeros(2, 1, 32, 32)

    actual = [apply_cutmix(images, 0.4, random)[1] for _ in range(2000)]
    expected = [cutmix_bbox_and_lam(images.shape, 0.4)[1] for _ in range(2000)]

    assert_same_distribution(actual, expected)


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_mixed_target_equals_each_images_pixel_fraction(batch_size):
    one_hot = torch.eye(batch_size)
    images = one_hot[:, :, None, None].repeat(1, 1, 9, 9)  # image i is 1 only in channel i
    for _ in range(50):
        mixed, targets = mix_batch(images, one_hot, mixup=0.8, cutmix=1.0, rng=random)

        torch.testing.assert_close(mixed.mean(dim=(2, 3)), targets)
        torch.testing.assert_close(targets.sum(dim=1), torch.ones(batch_size))
