"""Pool the class's margins, one per seed: `python docs/lab/pool.py 0.03 -0.01 0.08`.

Given the path of a figure1.csv with two or more models, it prints the margin of the first two.
"""

import csv
import math
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from bamboo.analysis.statistics import compute_confidence_half_width

# Where the confidence interval lies
ABOVE_ZERO = "is above 0"
BELOW_ZERO = "is below 0"
INCLUDES_ZERO = "includes 0"


def read_margin(csv_path: Path) -> float:
    """Return the first model's rise in token cosine similarity minus the second model's."""
    curves = defaultdict(list)
    lines = csv_path.read_text(encoding="utf-8-sig").splitlines()
    for row in csv.DictReader(lines):
        if row["measure"] == "centered_abs_cosine":
            curves[row["model"]].append(float(row["value"]))
    first_rise, second_rise, *_ = [curve[-1] - curve[0] for curve in curves.values()]
    return first_rise - second_rise


def parse_margin(argument: str) -> float:
    """Return the margin in `argument`, which is a number or the path of a CSV file."""
    if argument.endswith(".csv"):
        return read_margin(Path(argument))
    number = argument.rstrip(",")
    number = number.replace(",", ".")  # a decimal comma
    number = number.replace("\N{MINUS SIGN}", "-")
    return float(number)


def compare_with_zero(mean: float, half_width: float) -> str:
    if abs(mean) <= half_width:
        return INCLUDES_ZERO
    if mean > 0:
        return ABOVE_ZERO
    return BELOW_ZERO


def main(argv: list[str]) -> None:
    try:
        margins = [parse_margin(argument) for argument in argv]
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"error: each argument must be a number or a figure1.csv of two models ({error})")
    if not margins or not all(math.isfinite(margin) for margin in margins):
        sys.exit(__doc__)

    if len(margins) == 1:
        print(f"The margin is {margins[0]:+.3f}. Another seed may differ.")
        return
    mean = fmean(margins)
    half_width = compute_confidence_half_width(margins)
    print(f"The mean of {len(margins)} margins is {mean:+.3f} ± {half_width:.3f}.")
    print(f"Its 95% confidence interval {compare_with_zero(mean, half_width)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
