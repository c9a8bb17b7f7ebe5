"""Attention maps of the heads in the first, middle and last layer."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from bamboo.analysis.images import overlay_heat_map
from bamboo.plotting.canvas import Canvas, truncate_label
from bamboo.plotting.grids import draw_heat_map, draw_image_grid

MAX_HEADS = 6  # more would be too small to read


def select_layers(depth: int) -> dict[str, int]:
    """Return the title and the index of each layer that a grid of maps shows."""
    return {"first layer": 0, "middle layer": (depth - 1) // 2, "last layer": depth - 1}


def draw_text_attention(name: str, weights: Tensor, tokens: list[str]) -> Image.Image:
    """Draw the attention `weights` (depth, H, T, T) of the model `name` between `tokens`."""
    scaled_weights = weights / weights.amax(dim=(2, 3), keepdim=True)
    rows = {}
    for title, layer in select_layers(len(weights)).items():
        rows[title] = [draw_heat_map(head) for head in scaled_weights[layer, :MAX_HEADS]]
    caption = (
        "Each row is a query token and each column a key token, in the same order. White is an"
        " attention weight of 0, and the darkest red is the largest weight in that map."
    )
    return draw_heads(name, caption, rows, head_count=weights.shape[1], tick_labels=tokens)


def draw_image_attention(name: str, weights: Tensor, image: Image.Image, grid: int) -> Image.Image:
    """Draw the attention that each patch of `image` receives in the model `name`.

    `weights` is (depth, H, T, T), or (depth, H, 1, T) for the class token's query alone.
    """
    patch_weights = weights.mean(dim=2)[:, :, -(grid**2) :]  # (depth, H, N)
    maps = patch_weights.unflatten(2, (grid, grid))
    rows = {}
    for title, layer in select_layers(len(weights)).items():
        rows[title] = [overlay_heat_map(image, head) for head in maps[layer, :MAX_HEADS]]
    queries = "from the class token" if weights.shape[2] == 1 else "averaged over all queries"
    caption = f"Red is the attention weight on each patch, {queries}. Each map has its own scale."
    return draw_heads(name, caption, rows, head_count=weights.shape[1])


def draw_heads(
    name: str,
    caption: str,
    rows: dict[str, list[Image.Image]],
    head_count: int,
    tick_labels: Sequence[str] = (),
) -> Image.Image:
    titles = [f"head {index + 1} of {head_count}" for index in range(min(MAX_HEADS, head_count))]
    canvas = Canvas(f"Attention in {truncate_label(name)}", [caption])
    return draw_image_grid(canvas, rows, titles, tick_labels).to_image()
