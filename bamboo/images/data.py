"""From a script's settings to its training and validation datasets of images."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from bamboo.checkpoint import Checkpoint, get_data_fingerprint, load_resumed_checkpoint
from bamboo.datasets.info import DataInfo
from bamboo.images.augment import Augmentation
from bamboo.images.datasets import TrainingImageDataset, ValidationImageDataset
from bamboo.images.preprocessing import infer_image_config
from bamboo.images.sources import ImageSplits, load_image_splits
from bamboo.images.views import MultiViewDataset, ViewConfig
from bamboo.train.batches import VALIDATION_SEED
from model import ImageConfig


@dataclass
class ImageData:
    train: TrainingImageDataset  # shuffled and augmented
    validation: ValidationImageDataset  # center crops, in order
    image_config: ImageConfig
    classes: list[str]  # empty if the labels are not used
    info: DataInfo


@dataclass
class MultiViewData:
    train: MultiViewDataset
    validation: MultiViewDataset  # with the same random views in every run
    validation_images: ValidationImageDataset  # center crops
    image_config: ImageConfig
    info: DataInfo


def load_image_data(cfg: Any, *, use_labels: bool, init: Checkpoint | None = None) -> ImageData:
    """Load --data. The preprocessing is that of the model `init`, or else suits the data."""
    splits = load_run_splits(cfg, init)
    classes = splits.assign_class_indices() if use_labels else []
    return build_image_data(cfg, splits, choose_image_config(cfg, splits, init), classes)


def load_multi_view_data(
    cfg: Any, get_views: Callable[[Any, ImageConfig], list[ViewConfig]]
) -> MultiViewData:
    """Load --data without labels. Each example has the views in `get_views(cfg, image_config)`."""
    splits = load_run_splits(cfg, init=None)
    config = choose_image_config(cfg, splits, init=None)
    views = get_views(cfg, config)
    train = MultiViewDataset(splits.train, config, views=views, seed=cfg.seed, pack_size=cfg.pack)
    return MultiViewData(
        train=train,
        validation=MultiViewDataset(splits.validation, config, views=views, seed=VALIDATION_SEED),
        validation_images=ValidationImageDataset(splits.validation, config),
        image_config=config,
        info=describe_splits(splits, config, classes=[]),
    )


def load_run_splits(cfg: Any, init: Checkpoint | None, eval_only: bool = False) -> ImageSplits:
    """Load --data. A resumed or evaluated model keeps its pixel conversion and its classes."""
    resumed = load_resumed_checkpoint(cfg)
    trained_model = init if eval_only else resumed
    splits = load_image_splits(
        cfg.data,
        tuning=cfg.tuning,
        encoding=cfg.encoding,
        previous_fingerprints=[get_data_fingerprint(resumed), get_data_fingerprint(init)],
        pixel_conversion=trained_model.pixel_conversion if trained_model else None,
        requires_train=not eval_only,
    )
    if splits.fingerprint == get_data_fingerprint(resumed):
        splits.contents.annotation_errors.clear()
    return splits


def choose_image_config(cfg: Any, splits: ImageSplits, init: Checkpoint | None) -> ImageConfig:
    if init is not None and init.image is not None:
        return replace(init.image, size=cfg.image_size or init.image.size)
    return infer_image_config(
        splits.train,
        size=cfg.image_size,
        patch=cfg.patch,
        use_imagenet_statistics=cfg.recipe == "paper",
    )


def build_image_data(
    cfg: Any, splits: ImageSplits, config: ImageConfig, classes: list[str]
) -> ImageData:
    """Each field of Augmentation is the setting of the same name, if the script has it."""
    names = [field.name for field in fields(Augmentation) if hasattr(cfg, field.name)]
    augmentation_settings = {name: getattr(cfg, name) for name in names}
    if cfg.flip is None:
        augmentation_settings["flip"] = splits.is_flip_invariant
    train = TrainingImageDataset(
        splits.train,
        config,
        augmentation=Augmentation(**augmentation_settings),
        seed=cfg.seed,
        pack_size=cfg.pack if len(splits.train) else None,
    )
    validation = ValidationImageDataset(splits.validation, config)
    info = describe_splits(splits, config, classes)
    info.resolved_settings["flip"] = augmentation_settings["flip"]
    return ImageData(train, validation, config, classes, info)


def describe_splits(splits: ImageSplits, config: ImageConfig, classes: list[str]) -> DataInfo:
    return DataInfo(
        name=splits.name,
        fingerprints={"data": splits.fingerprint},
        training_hashes=splits.train.hashes,
        is_labeled=bool(classes),
        summary=splits.summarize(classes),
        resolved_settings={"image_size": config.size, "patch": config.patch},
        checkpoint_fields={
            "classes": classes or None,
            "pixel_conversion": splits.validation.pixel_conversion,
        },
    )
