"""Decoding image files to upright, 8-bit RGB pixels."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.datasets import list_images, write_photos

from bamboo.images.datasets import ValidationImageDataset
from bamboo.images.decoding import PixelConversion, read_image, read_value_range, to_pil_image
from bamboo.images.preprocessing import center_crop
from bamboo.images.sources import load_image_splits
from model import ImageConfig

ROTATE_CLOCKWISE = 6  # the EXIF orientation of an image that is stored rotated counterclockwise


def make_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE
    return exif


def read_with_fitted_white_level(path):
    pixel_conversion = PixelConversion().fit_to_ranges(read_value_range(path))
    return read_image(path, pixel_conversion=pixel_conversion)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("P", "gif"),
        ("RGBA", "png"),
        ("CMYK", "jpg"),
        ("I;16", "png"),
        ("I;16", "tif"),
        ("F", "tif"),
    ],
)
def test_gray_levels_are_preserved_in_every_mode(mode, suffix):
    expected = np.tile(np.arange(256, dtype=np.uint8), (8, 1))
    if mode == "I;16":
        image = Image.fromarray(expected.astype(np.uint16) * 257)
    elif mode == "F":
        image = Image.fromarray(expected / np.float32(255))
    else:
        image = Image.fromarray(expected).convert(mode)
    path = Path(f"x.{suffix}")
    image.save(path)

    actual = read_with_fitted_white_level(path)

    assert actual.mode == "RGB"
    assert np.abs(np.array(actual, int) - expected[:, :, None]).max() <= 2


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 16])
def test_bit_depth_of_16_bit_file_is_inferred(bit_depth):
    intensities = np.linspace(0, 1, 256)[None].repeat(4, axis=0)
    values = (intensities * (2**bit_depth - 1)).round().astype(np.uint16)
    Image.fromarray(values).save("x.tif")

    actual = read_with_fitted_white_level(Path("x.tif"))

    assert np.abs(np.array(actual)[:, :, 0] - 255 * intensities).max() <= 1


def test_dataset_shares_gray_background_and_white_level(tmp_path):
    for name, color in [("black", (0, 0, 0)), ("white", (255, 255, 255))]:
        icon = Image.new("RGBA", (4, 4), (*color, 0))  # transparent, except for its first pixel
        icon.putpixel((0, 0), (*color, 255))
        icon.save(tmp_path / f"{name}.png")
    for name, value in [("dim", 200), ("bright", 4000)]:
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(tmp_path / f"{name}.png")

    splits = load_image_splits(str(tmp_path))

    images = splits.train + splits.validation
    first_pixels = {}
    for index in range(len(images)):
        first_pixels[images.get_path(index).stem] = images.read(index)[0, :2, 0].tolist()
    expected = {"black": [0, 128], "white": [255, 128], "dim": [0, 0], "bright": [255, 255]}
    assert first_pixels == expected


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "png"), ("L", "tif"), ("RGBA", "tif"), ("RGB", "webp")]
)
def test_exif_orientation_is_applied(mode, suffix):
    upright = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6))
    rotated = upright.rotate(90, expand=True).convert(mode)
    path = Path(f"x.{suffix}")
    rotated.save(path, exif=make_rotation_exif(), lossless=True)

    assert np.array_equal(read_image(path), upright.convert("RGB"))


def test_malformed_exif_is_ignored():
    Image.new("RGB", (4, 6), "red").save("x.png", exif=b"Exif\0\0not a TIFF block")

    assert read_image(Path("x.png")).getpixel((0, 0)) == (255, 0, 0)


def test_reduced_jpeg_decoding_approximates_full_decoding(tmp_path):
    root = tmp_path / "jpeg"
    root.mkdir()
    with Image.open(write_photos(tmp_path / "png", count=1) / "0.png") as photo:
        photo.resize((1600, 1200)).save(root / "x.jpg", exif=make_rotation_exif())
    images = list_images(root)
    config = ImageConfig(size=64, patch=8, mean=(0.0,) * 3, std=(1.0,) * 3)
    expected = center_crop(to_pil_image(images.read(0)), config)

    actual = ValidationImageDataset(images, config)[[0]].inputs[0]

    assert images.read(0, min_size=128).shape == (200, 150, 3)
    assert np.abs(actual.numpy().astype(int) - expected).mean() < 2
