"""The data of pretrain_bert.py: a corpus, with a learned or a pretrained tokenizer."""

from typing import Any

from bamboo.checkpoint import load_resumed_checkpoint
from bamboo.hub.tokenizer import build_any_tokenizer
from bamboo.hub.vocabulary import open_vocabulary
from bamboo.text.corpus import Corpus
from bamboo.text.pretraining import PretrainingData, load_pretraining_data
from bamboo.text.tokenizers import TokenizerDescription
from bamboo.text.vocabulary import learn_vocabulary
from bamboo.train.distributed import RANK, broadcast_object


def load_text_data(cfg: Any) -> PretrainingData:
    return load_pretraining_data(cfg, select_vocabulary, build_any_tokenizer)


def select_vocabulary(cfg: Any, corpus: Corpus) -> TokenizerDescription:
    """Return the tokenizer of --vocabulary. A resumed run keeps the settings of its own."""
    resumed = load_resumed_checkpoint(cfg) if RANK == 0 else None
    stored = broadcast_object(resumed.tokenizer if resumed else None) or {}
    if cfg.vocabulary.isdecimal():
        description = learn_vocabulary(corpus, int(cfg.vocabulary))
        if stored.get("strip_accents") and stored != description:
            description = learn_vocabulary(corpus, int(cfg.vocabulary), strip_accents=True)
    else:
        description = open_vocabulary(cfg.vocabulary)

    if not stored or "json" in stored:
        return description
    # Format 1 lacked the tokens of added_tokens.json, so a pretrained vocabulary may have more.
    is_extended = "json" in description and stored["ids"].items() <= description["ids"].items()
    if is_extended or stored["ids"] == description["ids"]:
        return stored
    return description
