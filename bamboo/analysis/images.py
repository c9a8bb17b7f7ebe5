"""A model's input as a Pillow image, with overlays that mark its patches."""

import torch
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor

from bamboo.images.decoding import to_pil_image
from bamboo.plotting.charts import COLORS
from bamboo.plotting.grids import draw_heat_map
from model import ImageConfig

OVERLAY_SIZE = 336
OVERLAY_SHAPE = (OVERLAY_SIZE, OVERLAY_SIZE)


def denormalize_image(image: Tensor, config: ImageConfig) -> Image.Image:
    """Return the RGB image of a normalized (C, size, size) input."""
    pixels = image.cpu().permute(1, 2, 0)
    pixels = pixels * torch.tensor(config.std) + torch.tensor(config.mean)
    pixels = (255 * pixels).round().clamp(0, 255)
    return to_pil_image(pixels.byte().numpy()).convert("RGB")


def overlay_patch_boxes(image: Image.Image, is_marked: Tensor, grid: int) -> Image.Image:
    """Return `image` with a box around each patch where `is_marked` (N,) is True."""
    image = image.resize(OVERLAY_SHAPE)
    draw = ImageDraw.Draw(image)
    patch_size = OVERLAY_SIZE / grid
    for index in is_marked.nonzero().flatten().tolist():
        row, column = divmod(index, grid)
        left = patch_size * column
        top = patch_size * row
        box = (left, top, left + patch_size, top + patch_size)
        draw.rectangle(box, outline="black", width=6)
        draw.rectangle(box, outline="yellow", width=4)
    return image


def overlay_patch_grid(image: Image.Image, grid: int) -> Image.Image:
    """Return `image` with lines between its `grid` x `grid` patches."""
    image = image.resize(OVERLAY_SHAPE, Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(image)
    for index in range(1, grid):
        offset = OVERLAY_SIZE * index / grid
        draw.line((offset, 0, offset, OVERLAY_SIZE), fill="yellow", width=2)
        draw.line((0, offset, OVERLAY_SIZE, offset), fill="yellow", width=2)
    return image


def overlay_heat_map(image: Image.Image, weights: Tensor) -> Image.Image:
    """Return `image` in grayscale, and reddest at the largest of `weights` (grid, grid)."""
    return blend_with_grayscale(image, draw_heat_map(weights / weights.max()))


def overlay_segmentation(image: Image.Image, object_ids: Tensor) -> Image.Image:
    """Return `image` in grayscale, colored by each nonzero id of (grid, grid) `object_ids`."""
    palette = torch.tensor([ImageColor.getrgb(color) for color in ("white", *COLORS)])
    overlay = to_pil_image(palette[object_ids].byte().numpy())
    return blend_with_grayscale(image, overlay)


def blend_with_grayscale(image: Image.Image, overlay: Image.Image) -> Image.Image:
    grayscale = image.convert("L").convert("RGB")
    grayscale = grayscale.resize(OVERLAY_SHAPE, Image.Resampling.NEAREST)
    overlay = overlay.resize(OVERLAY_SHAPE, Image.Resampling.NEAREST)
    return Image.blend(grayscale, overlay, alpha=0.65)
