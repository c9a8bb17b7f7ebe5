"""MaskCut (Wang et al. 2023): segment up to three objects in a photo, with no labels.

    python examples/maskcut.py timm/vit_small_patch16_224.dino [--data photos/]
    python examples/maskcut.py MODEL --scenes 100       mean IoU on synthetic scenes

Patches are the nodes of a graph, with an edge wherever their attention keys in the last layer have
a high cosine similarity. A normalized cut of the graph separates one object from the rest. That
object's patches are then masked, and the cut is repeated.
"""

import re
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from bamboo import UserError
from bamboo.analysis.images import denormalize_image, overlay_heat_map, overlay_segmentation
from bamboo.analysis.inputs import PHOTOS_DIRECTORY
from bamboo.csv_files import write_csv
from bamboo.images.inputs import find_image_files
from bamboo.images.scenes import make_scene
from bamboo.inference import Model
from bamboo.outputs import claim_outputs, delete_outputs, list_outputs
from bamboo.plotting.canvas import Canvas, list_figure_files, truncate_label
from bamboo.plotting.grids import draw_image_grid
from bamboo.pretrained import HEADS_HELP, PIXELS_HELP, resize_encoder
from bamboo.terminal import print_lines
from bamboo.train.cli import run_cli
from bamboo.train.flags import Device, flag, parse_flags
from model import ImageEncoder

MAX_PATCHES = 4096  # the eigendecomposition is O(N^3); the published setting has 3,600 patches
MIN_OBJECT_AREA = 0.01  # as a fraction of the image
IMAGES_PER_PAGE = 6
PAGE_FILE = re.compile(r"maskcut(-\d+)?\.(png|svg)")


@dataclass
class Settings:
    model: str = flag("", "a run directory, a checkpoint or a pretrained image model")
    data: str = flag(str(PHOTOS_DIRECTORY), "an image file or a directory of images")
    scenes: int = flag(0, "evaluate on this many synthetic scenes, not on --data", maximum=10_000)
    out: str = flag("runs/maskcut", "output directory")
    threshold: float = flag(
        0.2, "cosine similarity above which two patches share an edge", minimum=-1, maximum=1
    )
    objects: int = flag(3, "maximum number of objects in an image", minimum=1, maximum=8)
    image_size: int | None = flag(None, "in pixels (default: the model's)", minimum=2, maximum=2048)
    device: Device | None = flag(None, "(default: the fastest available)")
    pixels: str | None = flag(None, PIXELS_HELP)
    heads: int | None = flag(None, HEADS_HELP, minimum=1)


@dataclass
class Segmentation:
    object_ids: Tensor  # (grid, grid): 0 for the background, then 1, 2, ...
    attention: Tensor  # (grid, grid): from the class token in the last layer, averaged over heads
    image: Image.Image  # the model's input


def compute_fiedler_vector(keys: Tensor, threshold: float) -> Tensor:
    """Return the relaxed normalized cut, (N,), of the graph of `keys` (N, D).

    It is the solution x of (D - W) x = lambda D x with the second-smallest lambda, where W is the
    affinity matrix and D the diagonal matrix of its row sums.
    """
    unit_keys = F.normalize(keys.double(), dim=1)
    similarity = unit_keys @ unit_keys.T
    W = torch.where(similarity > threshold, 1, 1e-5).double()  # not 0: the graph stays connected
    # Substituting y = D^(1/2) x gives an ordinary symmetric eigenproblem.
    scale = W.sum(dim=1).rsqrt()
    laplacian = torch.eye(len(W)) - scale[:, None] * W * scale
    return scale * torch.linalg.eigh(laplacian).eigenvectors[:, 1]


def select_foreground(eigenvector: Tensor) -> Tensor:
    """Return the mask of one object, from the Fiedler vector as (grid, grid)."""
    # The sign is arbitrary. Make the entry of the largest magnitude positive, unless that side of
    # the cut has three corners of the image, which marks it as the background.
    largest_entry = eigenvector.flatten()[eigenvector.abs().argmax()]
    eigenvector = eigenvector * largest_entry.sign()
    corners = eigenvector[[0, 0, -1, -1], [0, -1, 0, -1]]
    if (corners > eigenvector.mean()).sum() >= 3:
        eigenvector = -eigenvector
    is_foreground = eigenvector > eigenvector.mean()
    return find_connected_component(is_foreground, seed_index=int(eigenvector.argmax()))


def find_connected_component(mask: Tensor, seed_index: int) -> Tensor:
    """Return the 4-connected component of `mask` that contains the flat index `seed_index`."""
    component = torch.zeros_like(mask)
    component.view(-1)[seed_index] = True
    while True:
        padded = F.pad(component, (1, 1, 1, 1))
        vertical_neighbors = padded[:-2, 1:-1] | padded[2:, 1:-1]
        horizontal_neighbors = padded[1:-1, :-2] | padded[1:-1, 2:]
        dilated = component | (mask & (vertical_neighbors | horizontal_neighbors))
        if dilated.equal(component):
            return component
        component = dilated


def run_maskcut(keys: Tensor, threshold: float, max_objects: int) -> Tensor:
    """Return each patch's object id, (grid, grid), from `keys` (grid, grid, D)."""
    object_ids = torch.zeros(keys.shape[:2], dtype=torch.long)
    for object_id in range(1, max_objects + 1):
        is_unassigned = object_ids == 0
        masked_keys = keys * is_unassigned[:, :, None]  # a zero key is similar to no other
        eigenvector = compute_fiedler_vector(masked_keys.flatten(0, 1), threshold)
        mask = select_foreground(eigenvector.view_as(object_ids)) & is_unassigned
        if object_id > 1 and mask.float().mean() <= MIN_OBJECT_AREA:
            break  # the mask is discarded, so the next cut would be the same
        object_ids[mask] = object_id
    return object_ids


def segment_image(model: Model, image: Path | Image.Image, cfg: Settings) -> Segmentation:
    assert isinstance(model.encoder, ImageEncoder)
    grid = model.encoder.image.grid
    recorder = model.record_attention(image)
    keys = model.ordinary(recorder.keys[-1]).view(grid, grid, -1)  # of the patches
    class_attention = recorder.maps[-1][0, :, 0, -(grid**2) :]  # (heads, N)
    (pixels,) = model.prepare_inputs(image)
    return Segmentation(
        object_ids=run_maskcut(keys, cfg.threshold, cfg.objects),
        attention=class_attention.mean(dim=0).view(grid, grid),
        image=denormalize_image(pixels[0], model.encoder.image),
    )


def compute_mean_iou(predicted_ids: Tensor, target_ids: Tensor) -> float:
    """Return the mean over target objects of the best IoU with any predicted object."""
    resized = F.interpolate(
        predicted_ids[None, None].float(), target_ids.shape, mode="nearest-exact"
    )
    predicted_masks = split_into_masks(resized[0, 0])
    best_ious = []
    for target in split_into_masks(target_ids):
        ious = [compute_iou(prediction, target) for prediction in predicted_masks]
        best_ious.append(max(ious, default=0))
    return fmean(best_ious)


def split_into_masks(object_ids: Tensor) -> list[Tensor]:
    return [object_ids == object_id for object_id in object_ids.unique() if object_id != 0]


def compute_iou(first: Tensor, second: Tensor) -> float:
    """Return the intersection over union of two boolean masks."""
    return float((first & second).sum() / (first | second).sum())


def draw_page(
    stem: Path, segmentations: list[Segmentation], column_titles: list[str], note: str
) -> None:
    rows: dict[str, list[Image.Image]] = {"input": [], "objects": [], "attention": []}
    for segmentation in segmentations:
        image = segmentation.image
        rows["input"].append(image)
        rows["objects"].append(overlay_segmentation(image, segmentation.object_ids))
        rows["attention"].append(overlay_heat_map(image, segmentation.attention))
    legend = "Each color is one object. In the last row, red is the class token's attention."
    canvas = Canvas("MaskCut segmentations", [legend, note])
    draw_image_grid(canvas, rows, column_titles).save(stem)


def evaluate_on_scenes(model: Model, cfg: Settings) -> list[str]:
    """Write the IoU on each synthetic scene and one page of examples. Return the page's stem."""
    assert isinstance(model.encoder, ImageEncoder)
    claim_outputs(Path(cfg.out), list_figure_files("maskcut", with_csv=True))
    centered_box = F.pad(torch.ones(2, 2), (1, 1, 1, 1))  # the baseline: half the image's width
    segmentations = []
    csv_rows = []
    for index in range(cfg.scenes):
        image, target_ids = make_scene(index, model.encoder.image)
        segmentation = segment_image(model, image, cfg)
        iou = compute_mean_iou(segmentation.object_ids, target_ids)
        box_iou = compute_mean_iou(centered_box, target_ids)
        csv_rows.append((index, int(target_ids.max()), iou, box_iou))
        if index < IMAGES_PER_PAGE:
            segmentations.append(segmentation)

    _, _, ious, box_ious = zip(*csv_rows, strict=True)
    note = (
        f"Model: {truncate_label(model.name)}. Mean IoU on {cfg.scenes} synthetic scenes:"
        f" {fmean(ious):.3f}; a centered box has {fmean(box_ious):.3f}."
    )
    draw_page(Path(cfg.out, "maskcut"), segmentations, [], note)
    header = ("scene", "objects", "overlap", "box_overlap")
    write_csv(Path(cfg.out, "maskcut.csv"), header, csv_rows)
    return ["maskcut"]


def segment_photos(model: Model, cfg: Settings) -> list[str]:
    """Write the objects in each image of `cfg.data`, and return the stems of the pages."""
    paths = [Path(file) for file in find_image_files([cfg.data])]
    pages = list(batched(paths, IMAGES_PER_PAGE, strict=False))
    stems = ["maskcut", *(f"maskcut-{number}" for number in range(2, len(pages) + 1))]
    claim_outputs(Path(cfg.out), ["maskcut.csv", *list_figure_files(*stems)])
    csv_rows = []
    written_stems = []
    for stem, page_paths in zip(stems, pages, strict=False):
        segmentations = []
        file_names = []
        for path in page_paths:
            try:
                segmentation = segment_image(model, path, cfg)
            except UserError:  # a warning has named the unreadable file; continue with the others
                continue
            segmentations.append(segmentation)
            file_names.append(path.name)
            for row, column in segmentation.object_ids.nonzero().tolist():
                object_id = int(segmentation.object_ids[row, column])
                csv_rows.append((str(path), row, column, object_id))
        if segmentations:
            note = f"Model: {truncate_label(model.name)}."
            draw_page(Path(cfg.out, stem), segmentations, file_names, note)
            written_stems.append(stem)
    if not csv_rows:
        raise UserError(f"no image in --data {cfg.data} could be read")
    write_csv(Path(cfg.out, "maskcut.csv"), ("photo", "row", "column", "object"), csv_rows)
    return written_stems


def delete_stale_pages(output_directory: Path, current_stems: list[str]) -> None:
    """Delete an earlier run's other pages, which would seem to be this run's."""
    page_files = {name for name in list_outputs(output_directory) if PAGE_FILE.fullmatch(name)}
    delete_outputs(output_directory, page_files - set(list_figure_files(*current_stems)))


def main(argv: list[str] | None = None) -> Path:
    cfg = Settings(**parse_flags(Settings, __doc__, argv, positional=["model"]))
    if cfg.scenes and cfg.data != Settings.data:
        raise UserError("give --data or --scenes, not both")
    model = Model(cfg.model, cfg.device, cfg.pixels, cfg.heads)
    if not isinstance(model.encoder, ImageEncoder):
        raise UserError(f"{cfg.model} is a text model, but MaskCut needs an image model")
    resize_encoder(model.encoder, cfg.image_size)
    patch_count = model.encoder.image.grid**2
    if patch_count > MAX_PATCHES:
        raise UserError(
            f"{patch_count:,} patches exceed the limit of {MAX_PATCHES:,}; lower --image-size"
        )

    write_pages = evaluate_on_scenes if cfg.scenes else segment_photos
    stems = write_pages(model, cfg)
    delete_stale_pages(Path(cfg.out), stems)
    print_lines(f"wrote {Path(cfg.out, 'maskcut.csv')}")
    return Path(cfg.out)


if __name__ == "__main__":
    run_cli(main, memory_advice="try --device cpu, or a smaller model")
