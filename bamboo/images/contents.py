"""The result of reading a directory or an archive, before the validation split is selected."""

from dataclasses import dataclass, field

from bamboo.images.collection import ImageCollection

type LabelsByPath = dict[str, str | None]  # the class name of each image file, if it has one

UNSPLIT = ""  # the split name of data that has no splits


@dataclass
class SourceContents:
    splits: dict[str, ImageCollection] = field(default_factory=dict)  # train, val, test or UNSPLIT
    notes: list[str] = field(default_factory=list)  # one line for each kind of skipped input
    label_errors: list[str] = field(default_factory=list)  # raised only if a run needs labels
    # As label_errors, but not raised for a trained model, whose classes settle the ambiguity
    annotation_errors: list[str] = field(default_factory=list)
    # Declared splits that are not used. They stop every run that does not restore a legacy split.
    split_errors: list[str] = field(default_factory=list)
