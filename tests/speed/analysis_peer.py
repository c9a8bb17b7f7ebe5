"""The measures of `analyze.py figure1`, on hidden states from transformers.

    python -m speed.analysis_peer PHOTO_DIRECTORY SAMPLE_COUNT MODEL...

It draws no figure, which favors it in a comparison.
"""

import sys
from itertools import batched
from pathlib import Path

import torch
import transformers as hf
from support.datasets import list_images

from analyze import compute_measures
from bamboo.images.decoding import read_image

BATCH_SIZE = 8


@torch.inference_mode()
def measure_model(name, image_paths):
    options = {"mask_ratio": 0.0} if "mae" in name else {}
    model = hf.AutoModel.from_pretrained(name, **options, local_files_only=True)
    processor = hf.AutoImageProcessor.from_pretrained(name, local_files_only=True)
    for batch_paths in batched(image_paths, BATCH_SIZE, strict=False):
        images = [read_image(path) for path in batch_paths]
        output = model(**processor(images, return_tensors="pt"), output_hidden_states=True)
        for hidden_states in output.hidden_states[1:]:  # without the embeddings
            compute_measures(hidden_states[:, 1:])  # without the class token


def main():
    photo_directory, sample_count, *model_names = sys.argv[1:]
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    photos = list_images(Path(photo_directory))[: int(sample_count)]
    image_paths = [photos.get_path(index) for index in range(len(photos))]
    for name in model_names:
        measure_model(name, image_paths)


if __name__ == "__main__":
    main()
