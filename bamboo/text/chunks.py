"""Chunks of a text file, which can be read independently and in any order."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bamboo import UserError
from bamboo.datasets.tables import MAX_LINE_LENGTH, is_json_path, normalize_keys, read_lines
from bamboo.files import open_for_reading

CHUNK_BYTES = 2**20
DOCUMENT_END = None
JSON_TEXT_RECORD = re.compile(rb'(\xef\xbb\xbf)?\s*\{.*"(?i:text)"\s*:')


@dataclass
class Chunk:
    """The lines of a UTF-8 file that start within CHUNK_BYTES of the byte offset `start`."""

    path: Path
    start: int
    is_last: bool
    is_json: bool

    def read_lines(self) -> Iterator[str | None]:
        """Yield each non-blank line, and DOCUMENT_END after a file, a <doc> or a JSON record."""
        lines = filter(str.strip, re.split("[\r\n]", self.read_text()))
        if self.is_json:
            for line in lines:
                yield self.parse_json_text(line)
                yield DOCUMENT_END
            return

        is_document_open = True
        for line in lines:
            # WikiExtractor wraps each article in <doc id=...> and </doc>.
            if line.startswith("</doc>"):
                is_document_open = False
                yield DOCUMENT_END
            elif not line.startswith("<doc id="):
                is_document_open = True
                yield line
        if self.is_last and is_document_open:
            yield DOCUMENT_END

    def read_text(self) -> str:
        data = self.read_bytes()
        try:
            text = data.decode("utf-8-sig")
            if self.start == 0 and "\0" in text[:100]:  # every other byte of UTF-16 text is NUL
                raise UnicodeError
        except UnicodeError:
            for _ in read_lines(self.path):  # raises a UserError that has the line number
                pass
            raise
        return text

    def read_bytes(self) -> bytes:
        with open_for_reading(self.path) as file:
            if self.start > 0:
                file.seek(self.start - 1)
                file.readline(MAX_LINE_LENGTH)  # this line belongs to the previous chunk
            remaining_bytes = max(0, self.start + CHUNK_BYTES - file.tell())
            data = file.read(remaining_bytes)
            if data and not data.endswith(b"\n"):
                data += file.readline(MAX_LINE_LENGTH)
        if len(data) >= MAX_LINE_LENGTH:
            raise UserError(f"{self.path} has a line of over {MAX_LINE_LENGTH:,} bytes")
        return data

    def parse_json_text(self, line: str) -> str:
        text = parse_json_record(line, self.path).get("text")
        if not isinstance(text, str):
            raise UserError(f'{self.path}: each line must be a JSON object with a "text" string')
        return text


def parse_json_record(line: str, path: Path) -> dict[str, object]:
    """Return the JSON object in `line` of `path`, with case-folded keys."""
    try:
        return normalize_keys(json.loads(line))
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{path}: each line must be a JSON object") from error


def split_into_chunks(path: Path, byte_count: int) -> list[Chunk]:
    """Return the chunks of `path`, whose uncompressed size is `byte_count`."""
    with open_for_reading(path) as file:
        starts_with_record = bool(JSON_TEXT_RECORD.match(file.read(CHUNK_BYTES)))
    is_json = starts_with_record or is_json_path(path)
    starts = range(0, byte_count, CHUNK_BYTES)
    return [Chunk(path, start, is_last=start == starts[-1], is_json=is_json) for start in starts]
