"""Choosing the models of a figure: the included ones, Figure 2's pairs, and one seed of each."""

from bamboo import UserError
from bamboo.analysis import labels
from bamboo.analysis.settings import AnalysisSettings
from bamboo.analysis.statistics import LayerMetrics, group_by_label, group_by_modality

MASKED_OBJECTIVES = ("mae", "masked")
INCLUDED_MODELS = {  # the checkpoints in bamboo/models/, by modality and label
    "text": {
        labels.SUPERVISED_TEXT_CLASSIFIER: "included:text-classifier",
        labels.BERT: "included:text-masked",
        labels.CAUSAL_LANGUAGE_MODEL: "included:text-causal",
    },
    "images": {
        labels.SUPERVISED_VIT: "included:image-classifier",
        labels.MAE: "included:image-masked",
        labels.FINE_TUNED_MAE: "included:image-finetuned",
        labels.SIMCLR: "included:image-contrastive",
    },
}
FIGURE2_PAIRS = {
    "text": (labels.BERT, labels.SUPERVISED_TEXT_CLASSIFIER),
    "images": (labels.MAE, labels.SUPERVISED_VIT),
}


def select_included_models(figure: str, cfg: AnalysisSettings) -> dict[str, str]:
    """Return the included models for `figure`, as label -> name.

    --data alone selects the image models, and --text alone the text models.
    """
    if figure in ("gains", "crate"):
        raise UserError(f"{figure} needs a MODEL that was trained with another --block")
    modalities = ["text", "images"]
    if cfg.text and not cfg.data:
        modalities = ["text"]
    elif cfg.data and not cfg.text:
        modalities = ["images"]
    if figure in ("sheet", "bound"):  # these have no separate panels for each modality
        modalities = modalities[-1:]

    selected: dict[str, str] = {}
    for modality in modalities:
        models = INCLUDED_MODELS[modality]
        if figure == "figure2":
            models = {label: models[label] for label in FIGURE2_PAIRS[modality]}
        selected |= models
    return selected


def select_figure2_pairs(all_metrics: list[LayerMetrics]) -> list[LayerMetrics]:
    """Return masked and supervised models in turn: each modality's first of both, seed by seed."""
    selected: list[LayerMetrics] = []
    for group in group_by_modality(all_metrics).values():
        masked_seeds = find_seeds(group, MASKED_OBJECTIVES)
        supervised_seeds = find_seeds(group, ("classifier",))
        if masked_seeds and supervised_seeds and masked_seeds[0].shape == supervised_seeds[0].shape:
            for pair in zip(masked_seeds, supervised_seeds, strict=False):
                selected.extend(pair)
    return selected


def find_seeds(all_metrics: list[LayerMetrics], objectives: tuple[str, ...]) -> list[LayerMetrics]:
    """Return the seeds of the first label that was trained with one of `objectives`, or []."""
    for seeds in group_by_label(all_metrics).values():
        if seeds[0].objective in objectives:
            return seeds
    return []


def select_first_seeds(all_metrics: list[LayerMetrics]) -> list[LayerMetrics]:
    """Return the first model of each modality and label."""
    selected = []
    for group in group_by_modality(all_metrics).values():
        for seeds in group_by_label(group).values():
            selected.append(seeds[0])
    return selected
