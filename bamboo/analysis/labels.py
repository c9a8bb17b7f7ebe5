"""The default legend labels, and the colors that they keep in every figure."""

from collections.abc import Sequence
from itertools import cycle

from bamboo.plotting.charts import BLUE, COLORS, GRAY, GREEN, ORANGE, PINK

SUPERVISED_VIT = "supervised ViT"
MAE = "MAE"
FINE_TUNED_MAE = "fine-tuned MAE"
SIMCLR = "SimCLR"
SUPERVISED_TEXT_CLASSIFIER = "supervised text classifier"
BERT = "BERT"
FINE_TUNED_BERT = "fine-tuned BERT"
CAUSAL_LANGUAGE_MODEL = "causal language model"
UNTRAINED_MODEL = "untrained model"

# One color for each training objective, on text and on images.
FIXED_COLORS = {
    SUPERVISED_VIT: ORANGE,
    SUPERVISED_TEXT_CLASSIFIER: ORANGE,
    MAE: BLUE,
    BERT: BLUE,
    FINE_TUNED_MAE: GREEN,
    FINE_TUNED_BERT: GREEN,
    CAUSAL_LANGUAGE_MODEL: PINK,
    UNTRAINED_MODEL: GRAY,
}


def assign_colors(labels: Sequence[str]) -> dict[str, str]:
    """Return a color for each label. FIXED_COLORS apply if `labels` include a supervised model."""
    colors = {}
    if SUPERVISED_VIT in labels or SUPERVISED_TEXT_CLASSIFIER in labels:
        colors = dict(FIXED_COLORS)
    unused_first = sorted(COLORS, key=lambda color: color in colors.values())
    palette = cycle(unused_first)
    for label in labels:
        if label not in colors:
            colors[label] = next(palette)
    return colors
