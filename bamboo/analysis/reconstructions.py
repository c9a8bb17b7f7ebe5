"""The figure of an MAE's masked inputs and reconstructions."""

import math
from pathlib import Path

from torch import Tensor

from bamboo.analysis.images import denormalize_image
from bamboo.plotting.canvas import Canvas
from bamboo.plotting.grids import draw_image_grid
from model import ImageConfig


def unpatchify(patches: Tensor, patch_size: int) -> Tensor:
    """Return the (B, C, size, size) images of `patches` (B, N, P): the inverse of `patchify`."""
    batch_size, patch_count, _ = patches.shape
    grid = math.isqrt(patch_count)
    size = grid * patch_size
    tiles = patches.view(batch_size, grid, grid, patch_size, patch_size, -1)
    return tiles.permute(0, 5, 1, 3, 2, 4).reshape(batch_size, -1, size, size)


def draw_reconstructions(
    stem: Path,
    *,
    originals: Tensor,
    masked_patches: Tensor,
    reconstructed_patches: Tensor,
    config: ImageConfig,
    is_normalized: bool,
) -> None:
    """Save `originals` (B, C, size, size) above the images of the two (B, N, P) tensors.

    `is_normalized` says that the MAE's targets are normalized within each patch.
    """
    batches = {
        "original": originals,
        "masked": unpatchify(masked_patches, config.patch),
        "reconstructed": unpatchify(reconstructed_patches, config.patch),
    }
    rows = {}
    for title, images in batches.items():
        rows[title] = [denormalize_image(image, config) for image in images]
    caption = []
    if is_normalized:
        caption.append(
            "The MAE predicts normalized pixels, so each masked patch is shown with the original's"
            " mean and standard deviation."
        )
    canvas = Canvas("MAE reconstructions of validation images", caption)
    draw_image_grid(canvas, rows).save(stem, print_paths=False)
