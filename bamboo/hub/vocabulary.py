"""Reading tokenizer files as transformers does, and the vocabularies that --vocabulary names."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bamboo import UserError
from bamboo.datasets.tables import read_lines
from bamboo.hub.convert import ANY_MODEL_HINT
from bamboo.hub.download import HUB_NAME, HubDirectory, ModelDirectory, read_json
from bamboo.hub.families import HubConfig
from bamboo.hub.tokenizer import (
    build_wordpiece_backend,
    describe_backend,
    import_tokenizers,
    parse_tokenizer_json,
    set_template,
)
from bamboo.text.tokenizers import BERT_SPECIAL_TOKENS, TokenizerDescription, describe_wordpiece

KINDS_BY_CLASS = {  # by the tokenizer_class of transformers, without the suffix "Fast"
    "BertTokenizer": "wordpiece",
    "DistilBertTokenizer": "wordpiece",
    "ElectraTokenizer": "wordpiece",
    "MobileBertTokenizer": "wordpiece",
    "GPT2Tokenizer": "bpe",
    "PreTrainedTokenizer": "generic",
    "TokenizersBackend": "generic",
}
# In the order in which transformers appends those that the vocabulary lacks
SPECIAL_TOKEN_KEYS = [
    f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
]
BERT_TOKEN_KEYS = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
DEFAULT_SPECIAL_TOKENS: dict[str, HubConfig] = {
    "wordpiece": dict(zip(BERT_TOKEN_KEYS, BERT_SPECIAL_TOKENS, strict=True)),
    "bpe": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "generic": {},
}
VOCABULARY_FILES = {"wordpiece": "vocab.txt", "bpe": "vocab.json", "generic": "tokenizer.json"}
ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def open_vocabulary(name: str) -> TokenizerDescription:
    """Return the tokenizer to pre-train with, from a vocab.txt or a model's files."""
    path = Path(name)
    description = None
    if path.is_file():
        tokens = "".join(read_lines(path)).rstrip("\n").split("\n")
        description = describe_wordpiece(tokens, lowercase=not has_capitals(tokens))
    elif path.is_dir() or (HUB_NAME.fullmatch(name) and path.suffix != ".txt"):
        directory = ModelDirectory(name) if path.is_dir() else HubDirectory(name)
        description = read_tokenizer(directory, "BertTokenizer", use_bert_template=True)
    if description is None:
        raise UserError(f"--vocabulary {name} is not a size, a file or a model with a vocabulary")
    check_special_tokens(f"--vocabulary {name}", description["ids"])
    return description


def check_special_tokens(name: str, ids: dict[str, int]) -> None:
    missing_tokens = [token for token in BERT_SPECIAL_TOKENS if token not in ids]
    if missing_tokens:
        raise UserError(f"{name} lacks {', '.join(missing_tokens)}")


def has_capitals(tokens: Iterable[str]) -> bool:
    """Special tokens, such as [CLS] or <S>, do not count."""
    return any(token != token.lower() for token in tokens if not token.startswith(("[", "<")))


def read_tokenizer(
    directory: ModelDirectory, default_class: str, use_bert_template: bool = False
) -> TokenizerDescription | None:
    """Return the tokenizer that AutoTokenizer would load, or None if it has no files.

    With `use_bert_template`, a sequence is [CLS] text [SEP], whatever the files specify.
    """
    settings = directory.read_settings("tokenizer_config.json")
    declared_settings = directory.read_settings("config.json") | settings
    class_name = declared_settings.get("tokenizer_class") or default_class
    kind = KINDS_BY_CLASS.get(str(class_name).removesuffix("Fast"))
    if kind is None:
        raise UserError(
            f"{directory.name} has tokenizer_class {class_name}; "
            f"Bamboo supports {', '.join(KINDS_BY_CLASS)}. {ANY_MODEL_HINT}"
        )
    path = directory.find_file("tokenizer.json", VOCABULARY_FILES[kind])
    if path is None:
        return None

    settings = DEFAULT_SPECIAL_TOKENS[kind] | settings
    if "added_tokens_decoder" not in settings:
        settings |= directory.read_settings("special_tokens_map.json")
    serialized = read_json(path) if path.name == "tokenizer.json" else {}
    if kind == "generic":
        backend = parse_tokenizer_json(json.dumps(serialized))
    elif kind == "wordpiece":
        backend = read_wordpiece(path, serialized, settings)
    else:
        backend = read_byte_pairs(directory, serialized, settings)
    add_tokens(backend, directory, serialized, settings)

    if use_bert_template:
        check_special_tokens(directory.name, backend.get_vocab())
        set_template(backend, "[CLS]", "[SEP]", repeats_first=False)
    elif kind == "wordpiece":
        first = get_content(settings["cls_token"])
        set_template(backend, first, get_content(settings["sep_token"]), repeats_first=False)
    elif not serialized:  # a tokenizer.json has its own template
        bos_token = get_content(settings["bos_token"]) if settings.get("add_bos_token") else None
        eos_token = get_content(settings["eos_token"]) if settings.get("add_eos_token") else None
        set_template(backend, bos_token, eos_token, repeats_first=True)
    return describe_backend(backend, settings)


def get_content(token: str | HubConfig) -> str:
    return token["content"] if isinstance(token, dict) else token


def read_wordpiece(path: Path, serialized: HubConfig, settings: HubConfig) -> Any:
    if serialized:
        check_model_type(path, serialized, "WordPiece")
        ids = serialized["model"]["vocab"]
    else:
        tokens = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        ids = {token: token_id for token_id, token in enumerate(tokens)}
    unknown_token = get_content(settings["unk_token"])
    if unknown_token not in ids:
        raise UserError(f"{path} lacks {unknown_token}")
    defaults = {"do_lower_case": not has_capitals(ids)}
    return build_wordpiece_backend(ids, defaults | settings | {"unk_token": unknown_token})


def read_byte_pairs(directory: ModelDirectory, serialized: HubConfig, settings: HubConfig) -> Any:
    """Return what transformers' GPT2Tokenizer builds from `settings`, without added tokens."""
    if serialized:
        check_model_type(directory.path / "tokenizer.json", serialized, "BPE")
        ids = serialized["model"]["vocab"]
        merges = serialized["model"]["merges"]
    else:
        ids = directory.read_settings("vocab.json")
        lines = directory.require_file("merges.txt").read_text(encoding="utf-8-sig").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": settings.get("add_prefix_space", False),
        "trim_offsets": True,
    }
    contents = {
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "pre_tokenizer": byte_level,
        "post_processor": serialized.get("post_processor"),
        "decoder": byte_level,
    }
    return parse_tokenizer_json(json.dumps(contents))


def check_model_type(path: Path, serialized: HubConfig, expected_type: str) -> None:
    model_type = serialized["model"].get("type", expected_type)
    if model_type != expected_type:
        raise UserError(f"{path} has a {model_type} tokenizer; its class needs {expected_type}")


def add_tokens(
    backend: Any, directory: ModelDirectory, serialized: HubConfig, settings: HubConfig
) -> None:
    """Register the added tokens, in the order of their ids, and then the other special tokens."""
    special_tokens = list_special_tokens(settings)
    tokens_by_id = settings.get("added_tokens_decoder")
    if tokens_by_id is None:
        tokens_by_id = {}
        for content, token_id in directory.read_settings("added_tokens.json").items():
            tokens_by_id[token_id] = {
                "content": content,
                "normalized": content not in special_tokens,
            }
        for token in serialized.get("added_tokens", []):
            tokens_by_id[token["id"]] = token

    tokens = {}
    for token_id in sorted(tokens_by_id, key=int):
        tokens[tokens_by_id[token_id]["content"]] = tokens_by_id[token_id]
    for content, token in special_tokens.items():
        tokens[content] = tokens.get(content, token) | {"special": True}

    token_class = import_tokenizers().AddedToken
    added_tokens = []
    for token in tokens.values():
        fields = {name: token[name] for name in ADDED_TOKEN_FIELDS if name in token}
        added_tokens.append(token_class(**fields))
    backend.add_tokens(added_tokens)


def list_special_tokens(settings: HubConfig) -> dict[str, HubConfig]:
    """Return the fields of each special token in `settings`, by its content."""
    other_keys = [key for key in settings if key.endswith("_token")]
    tokens = [settings.get(key) for key in SPECIAL_TOKEN_KEYS + other_keys]
    extra_tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    if isinstance(extra_tokens, dict):
        extra_tokens = extra_tokens.values()
    tokens += extra_tokens or []

    special_tokens = {}
    for token in tokens:
        if isinstance(token, str):
            special_tokens[token] = {"content": token}
        elif isinstance(token, dict):
            special_tokens[token["content"]] = token
    return special_tokens
