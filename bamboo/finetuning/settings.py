"""The flags of finetune.py that depend on the model in --init."""

from dataclasses import asdict

from bamboo import UserError
from bamboo.checkpoint import UNSUPPORTED_POOL, Checkpoint
from bamboo.train.flags import Flags, reject_flags

TABLE_FLAGS = ("text_columns", "label_column", "regression")
TEXT_FLAGS = ("task", *TABLE_FLAGS, "length", "dropout", "widening")
AUGMENTATION_FLAGS = ("crop_area", "flip", "randaugment", "erase", "mixup", "cutmix")
IMAGE_FLAGS = ("image_size", "patch", "pack", "tuning", "pixels", *AUGMENTATION_FLAGS)
ENCODER_TRAINING_FLAGS = ("layer_decay", "damp_depth", "drop_path", "dropout", "widening")
# All that --eval-only reads. The shape's flags are checked against the model.
EVALUATION_FLAGS = (
    *("init", "eval_only", "pool", "pixels", "data", "encoding", "tuning", "image_size", "length"),
    *("task", "text_columns", "label_column", "depth", "width", "heads", "block", "norm", "patch"),
    *("out", "resume", "device", "micro_batch", "threads", "workers"),
)


def reject_unused_flags(flags: Flags, init: Checkpoint) -> None:
    """Raise if `flags` has one that this use of the model `init` would silently ignore."""
    if flags.get("eval_only"):
        training_names = [name for name in flags if name not in EVALUATION_FLAGS]
        if flags.get("precision") == "fp32":  # as evaluation always is
            training_names.remove("precision")
        reject_flags(flags, training_names, "--eval-only, which trains nothing")
    elif flags.get("probe"):
        reject_flags(flags, ENCODER_TRAINING_FLAGS, "--probe, which freezes the encoder")
    if init.image is not None:
        reject_flags(flags, TEXT_FLAGS, "an image model")
        return
    reject_flags(flags, IMAGE_FLAGS, "a text model")
    if flags.get("task"):
        reject_flags(flags, TABLE_FLAGS, "a GLUE task")


def get_default_pool(init: Checkpoint) -> str:
    if init.pool == UNSUPPORTED_POOL:
        raise UserError("--init has a pooling that Bamboo lacks; give --pool mean or --pool class")
    if init.pool is not None:
        return init.pool
    return "class" if "pooler.weight" in init.weights else "mean"


def get_eval_only_flags(flags: Flags, init: Checkpoint) -> Flags:
    """Return `flags` with the head of `init`, and with its task or columns unless they are set."""
    name = flags["init"]
    if init.classes is None:
        raise UserError(f"{name} has no classifier to evaluate; fine-tune or --probe it first")
    if flags.get("pool", init.pool) != init.pool:
        raise UserError(f"the head of {name} was not trained with --pool {flags['pool']}")

    task_flags = {}
    if init.text_task is not None:
        trained_task = init.text_task.task
        if trained_task and flags.get("task", trained_task) != trained_task:
            raise UserError(f"{name} was fine-tuned on {trained_task}, not on {flags['task']}")
        if flags.keys().isdisjoint(["task", *TABLE_FLAGS]):
            task_flags = asdict(init.text_task)
    head_flags = {"pool": init.pool, "probe": init.kind == "probe"}
    return task_flags | flags | head_flags | {"steps": 0, "epochs": None}
