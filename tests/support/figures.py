"""Readers for the CSV, SVG and Markdown files that analyses and studies write."""

import csv
import json
from xml.etree import ElementTree

# finetune.py takes the architecture from its --init, so these settings do not affect its run.
SETTINGS_UNUSED_BY_FINETUNING = {"size", "shrink_branches"}


def read_csv_rows(path):
    """Return the rows of the CSV file at `path`, as dicts keyed by column name."""
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_curves(path):
    """Return a figure's CSV file as {(model, measure): one value per layer}."""
    curves = {}
    for row in read_csv_rows(path):
        curve = curves.setdefault((row["model"], row["measure"]), [])
        curve.append(float(row["value"]))
    return curves


def find_svg_elements(path, tag):
    """Return the top-level `tag` elements of the SVG file at `path`, in drawing order."""
    return ElementTree.parse(path).getroot().findall(f"{{*}}{tag}")


def read_svg_text(path):
    """Return all the text of the SVG file at `path`, joined by spaces."""
    return " ".join(element.text or "" for element in find_svg_elements(path, "text"))


def read_settings(run_directory):
    """Return the settings that identify the run in `run_directory`."""
    result = json.loads((run_directory / "result.json").read_text("utf-8"))
    return result["identity"]["settings"]


def find_setting_differences(first_directory, second_directory):
    """Return the names of the settings that both runs have and whose values differ."""
    first = read_settings(first_directory)
    second = read_settings(second_directory)
    differences = {name for name in first.keys() & second.keys() if first[name] != second[name]}

    is_finetuning = "layer_decay" in first or "layer_decay" in second
    if is_finetuning:
        return differences - SETTINGS_UNUSED_BY_FINETUNING
    return differences


def read_markdown_rows(path):
    """Return the cells of every table row in the Markdown file at `path`."""
    rows = []
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("|"):
            rows.append([cell.strip() for cell in line.strip("|").split("|")])
    return rows
