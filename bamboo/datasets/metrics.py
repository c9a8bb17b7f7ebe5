"""Evaluation metrics of all predictions and labels. Each is 1 at best, and 0 if undefined."""

import statistics
from collections.abc import Callable

import numpy as np

Metric = Callable[[np.ndarray, np.ndarray], float]


def accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(predictions == labels))


def balanced_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean of the per-class recalls."""
    recalls = [np.mean(predictions[labels == label] == label) for label in np.unique(labels)]
    return float(np.mean(recalls))


def majority_baseline(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the accuracy of always predicting the most frequent class of `labels`."""
    _, class_counts = np.unique(labels, return_counts=True)
    return float(class_counts.max() / len(labels))


def f1(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the binary F1 score, with class 1 as the positive class."""
    true_positives = np.sum(predictions * labels)
    return float(2 * true_positives / max(1, predictions.sum() + labels.sum()))


def f1_and_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return (f1(predictions, labels) + accuracy(predictions, labels)) / 2


def matthews(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return the Matthews correlation, which for two classes equals Pearson's."""
    if is_constant(predictions) or is_constant(labels):
        return 0.0
    return float(np.corrcoef(predictions, labels)[0, 1])


def spearman(predictions: np.ndarray, labels: np.ndarray) -> float:
    """Return Spearman's rank correlation. Tied values get the mean of their ranks."""
    if is_constant(predictions) or is_constant(labels):
        return 0.0
    return statistics.correlation(predictions.tolist(), labels.tolist(), method="ranked")


def is_constant(values: np.ndarray) -> bool:
    return len(np.unique(values)) < 2
