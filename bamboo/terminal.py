"""Terminal output that is safe for file names and text from a user's data."""

import re
import sys
from functools import cache

# C0 and C1 controls, line and paragraph separators, bidirectional overrides, and surrogates.
CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for characters that control a terminal or end a line."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), text)


def print_lines(*lines: str) -> None:
    """Print `lines` to stdout, escaped, in one write so that processes do not interleave."""
    text = "".join(f"{escape_control_characters(line)}\n" for line in lines)
    print(text, end="", flush=True)


@cache
def warn_once(message: str) -> None:
    """Print `message` to stderr, unless this process has already printed it."""
    print(escape_control_characters(message), file=sys.stderr, flush=True)
