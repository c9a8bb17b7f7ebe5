"""Five workloads at a typical size and at ten times that, to detect superlinear running time.

Each `prepare_` function writes the inputs for `scale` times the typical size under `directory`,
and returns the function to time.
"""

import itertools
from functools import partial

import numpy as np
from support.datasets import read_speeches, write_images

from bamboo.images.sources import load_image_splits
from bamboo.text.corpus import Corpus
from bamboo.text.vocabulary import learn_vocabulary
from bamboo.train.serialization import write_torch_file
from model import Config, Transformer
from speed.loading import tokenize_without_cache
from speed.timing import call_main_silently, measure_median_seconds

LARGE_SCALE = 10
FILE_COUNT = 10_000
CLASS_COUNT = 100


def prepare_training_startup(directory, scale):
    write_images(directory, ["template.jpg"])
    jpeg_bytes = (directory / "template.jpg").read_bytes()
    dataset_directory = directory / f"files-{scale}"
    for index in range(FILE_COUNT * scale):
        split_name = "val" if index < CLASS_COUNT else "train"
        class_directory = dataset_directory / split_name / str(index % CLASS_COUNT)
        class_directory.mkdir(parents=True, exist_ok=True)
        unique_suffix = str(index).encode()  # so that no two files are duplicates
        (class_directory / f"{index}.jpg").write_bytes(jpeg_bytes + unique_suffix)
    run_indices = itertools.count()

    def train_one_step():
        output_directory = directory / f"startup-{scale}-{next(run_indices)}"  # never a resume
        call_main_silently("train_vit.py", data=dataset_directory, steps=1, out=output_directory)

    return train_one_step


def prepare_evaluation(directory, scale):
    validation = load_image_splits(None).validation
    images = np.tile(validation.items, (scale, 1, 1, 1))
    labels = np.array(validation.classes)[np.tile(validation.labels, scale)]
    path = directory / f"images-{scale}.npz"
    train_images = 255 - images[:9]  # inverted, so that they duplicate no validation image
    np.savez(path, images=train_images, labels=labels[:9], val_images=images, val_labels=labels)
    return partial(
        call_main_silently,
        "finetune.py",
        init="included:vit",
        data=path,
        eval_only=True,
        out=directory / f"evaluation-{scale}",
    )


def prepare_saving(directory, scale):
    transformer = Transformer(Config(depth=12 * scale, width=64, heads=4))
    return partial(write_torch_file, {"model": transformer.state_dict()}, directory / "weights.pt")


def prepare_analysis(directory, scale):
    flags = {"data": "embedded", "samples": 64 * scale, "out": directory}
    return partial(call_main_silently, "analyze.py", "figure1", **flags)


def prepare_tokenization(directory, scale):
    path = directory / f"corpus-{scale}.txt"
    path.write_text(read_speeches(2**22) * scale, encoding="utf-8")
    vocabulary = learn_vocabulary(Corpus(None), size=4096)
    return partial(tokenize_without_cache, Corpus(path), vocabulary)


WORKLOADS = {
    "Starting on 10,000 files, with one step": prepare_training_startup,
    "Evaluating 2,000 images": prepare_evaluation,
    "Saving 12 blocks": prepare_saving,
    "Figure 1 of the included models on 64 images": prepare_analysis,
    "Tokenizing 2 MB": prepare_tokenization,
}


def benchmark_scaling(cfg, temporary_directory):
    """No ratio should exceed LARGE_SCALE."""
    print()
    for title, prepare_workload in WORKLOADS.items():
        workloads = {
            "typical": prepare_workload(temporary_directory, scale=1),
            "large": prepare_workload(temporary_directory, scale=LARGE_SCALE),
        }
        seconds = measure_median_seconds(workloads, round_count=1)
        ratio = seconds["large"] / seconds["typical"]
        print(
            f"{title:46}{seconds['typical']:6.3f} s; "
            f"at {LARGE_SCALE} times the size {seconds['large']:6.3f} s ({ratio:.1f}x)"
        )
