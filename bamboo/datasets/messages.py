"""Formatting the notes and errors that describe a dataset."""

from collections.abc import Collection, Iterable

MAX_EXAMPLES = 3


def format_examples(values: Iterable[object]) -> str:
    """Return the first few of `values`, comma-separated, with an ellipsis if there are more."""
    names = [str(value) for value in values]
    if len(names) > MAX_EXAMPLES:
        names[MAX_EXAMPLES:] = ["..."]
    return ", ".join(names)


def describe_skipped(examples: Collection[object], description: str) -> list[str]:
    """Return ["skipped N `description`: a, b, ..."], or no line if `examples` is empty."""
    if len(examples) == 0:
        return []
    line = f"skipped {len(examples):,} {description}"
    names = format_examples(example for example in examples if example != "")
    if names:
        line += f": {names}"
    return [line]
