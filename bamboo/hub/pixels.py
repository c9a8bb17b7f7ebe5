"""The image preprocessing of a pretrained model, from its own files or from --pixels."""

import math
from dataclasses import replace

from PIL import Image

from bamboo import UserError
from bamboo.hub.download import ModelDirectory
from bamboo.hub.families import CLIP, Family, HubConfig
from bamboo.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from bamboo.terminal import warn_once
from model import ImageConfig

PIXELS_USAGE = "--pixels imagenet, or --pixels MEAN,STD, such as 0.5,0.5"


def apply_pixels_flag(image_config: ImageConfig, pixels: str, model_name: str) -> ImageConfig:
    """Return `image_config` with the mean and standard deviation that `pixels` specifies.

    `pixels` is "imagenet", or the means followed by the standard deviations: one of each, or one
    of each per channel.
    """
    channels = image_config.channels
    values = parse_pixel_statistics(str(pixels))
    if len(values) == 2:
        values = [values[0]] * channels + [values[1]] * channels
    mean = values[:channels]
    std = values[channels:]
    is_in_range = all(0 <= value <= 1 for value in values)
    if len(values) != 2 * channels or not is_in_range or 0 in std:
        raise UserError(
            f"--pixels {pixels} is not a mean and standard deviation from 0 to 1 "
            f"for {channels} channel(s); give {PIXELS_USAGE}"
        )
    warn_once(f"note: {model_name} normalizes pixels with mean {mean} and standard deviation {std}")
    return replace(image_config, mean=tuple(mean), std=tuple(std))


def parse_pixel_statistics(pixels: str) -> list[float]:
    """Return the numbers in `pixels`, or an empty list if it is malformed."""
    if pixels.lower() == "imagenet":
        return [*IMAGENET_MEAN, *IMAGENET_STD]
    try:
        return [float(value) for value in pixels.split(",")]
    except ValueError:
        return []


def read_image_config(
    directory: ModelDirectory, family: Family, hub_config: HubConfig, pixels: str | None
) -> ImageConfig:
    """Return the preprocessing of a transformers model. `pixels` fills in missing statistics."""
    processor = directory.read_settings("processor_config.json").get("image_processor")
    if processor is None:
        processor = directory.read_settings("preprocessor_config.json")
    has_statistics = has_pixel_statistics(processor, family)
    if not has_statistics and not pixels:
        raise UserError(
            f"{directory.name} has no preprocessor_config.json with its pixel statistics; "
            f"give {PIXELS_USAGE}"
        )

    image_size = hub_config["image_size"]
    defaults = {
        "size": image_size,
        "crop_size": image_size,
        "resample": Image.Resampling.BILINEAR.value,
        "image_mean": 0.5,
        "image_std": 0.5,
    }
    processor = defaults | family.processor_defaults | processor
    image_config = convert_processor(directory.name, processor, hub_config)
    if has_statistics:
        return image_config
    return apply_pixels_flag(image_config, str(pixels), directory.name)


def has_pixel_statistics(processor: HubConfig, family: Family) -> bool:
    """Return whether `processor` lists its statistics, or is of a class with known defaults."""
    if not processor:
        return False
    if "image_mean" in processor and "image_std" in processor:
        return True
    class_name = processor.get("image_processor_type") or processor.get(
        "feature_extractor_type", ""
    )
    class_name = str(class_name).lower()
    if not class_name:
        return True
    if family is CLIP:
        return class_name.startswith("clip")
    return class_name.startswith(("vit", "beit"))


def convert_processor(model_name: str, processor: HubConfig, hub_config: HubConfig) -> ImageConfig:
    """Return the ImageConfig that is equivalent to the settings of a transformers `processor`."""
    image_size = hub_config["image_size"]
    channels = hub_config["num_channels"]
    resize_size = processor["size"]
    is_cropped = processor.get("do_center_crop")
    output_size = processor["crop_size"] if is_cropped else resize_size
    is_square = isinstance(image_size, int) and get_edge_lengths(output_size) == {image_size}
    if not is_square or channels not in (1, 3):
        raise UserError(
            f"{model_name} must take square grayscale or RGB images of its processor's size, but "
            f"has image_size={image_size}, num_channels={channels} and processor size {output_size}"
        )

    squash = not is_cropped
    if isinstance(resize_size, dict):
        squash = "height" in resize_size
    return ImageConfig(
        size=image_size,
        patch=hub_config["patch_size"],
        mean=get_channel_statistics(processor, "image_mean", channels, identity=0.0),
        std=get_channel_statistics(processor, "image_std", channels, identity=1.0),
        center=min(1.0, image_size / min(get_edge_lengths(resize_size))),
        squash=squash,
        resample=processor["resample"],
    )


def get_edge_lengths(size: int | dict[str, int | None]) -> set[int]:
    if isinstance(size, dict):
        return {length for length in size.values() if length}
    return {size}


def get_channel_statistics(
    processor: HubConfig, key: str, channels: int, identity: float
) -> tuple[float, ...]:
    """Return `processor[key]` per channel, for pixels from 0 to 1.

    `identity` is the value for a processor that does not normalize.
    """
    rescale_factor = 1
    if processor.get("do_rescale", True):
        rescale_factor = processor.get("rescale_factor", 1 / 255)
    white_level = round(255 * rescale_factor, 6)  # a pixel of 255, before normalization

    values = processor[key] if processor.get("do_normalize", True) else identity
    if not isinstance(values, list | tuple):
        values = [values] * channels
    return tuple(value / white_level for value in values)


def convert_timm_preprocessing(pretrained_cfg: HubConfig, size: int, patch: int) -> ImageConfig:
    """Return the ImageConfig that is equivalent to the `pretrained_cfg` in timm's config.json."""
    resize_size = math.floor(size / pretrained_cfg["crop_pct"])
    interpolation = pretrained_cfg["interpolation"].upper()
    return ImageConfig(
        size=size,
        patch=patch,
        mean=tuple(pretrained_cfg["mean"]),
        std=tuple(pretrained_cfg["std"]),
        center=min(1.0, size / resize_size),
        squash=pretrained_cfg.get("crop_mode") == "squash",
        resample=Image.Resampling[interpolation].value,
    )
