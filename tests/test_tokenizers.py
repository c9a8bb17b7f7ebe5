"""Our WordPiece and pretrained tokenizers against transformers, and --vocabulary."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from support.commands import get_user_error
from support.hub_models import (
    REAL_BERT,
    REAL_GPT2,
    generate_texts,
    get_corpus_text,
    list_stable_characters,
    train_tokenizer,
    update_json,
)
from support.text_data import UNK_ID

from bamboo.hub.download import HubDirectory, ModelDirectory
from bamboo.hub.tokenizer import build_any_tokenizer
from bamboo.hub.vocabulary import open_vocabulary, read_tokenizer
from bamboo.text.classification import TextClassificationDataset
from bamboo.text.corpus import Corpus
from bamboo.text.labeled import TextSplit
from bamboo.text.token_cache import load_tokens
from bamboo.text.tokenizers import BERT_SPECIAL_TOKENS, build_tokenizer, describe_wordpiece
from bamboo.text.vocabulary import learn_vocabulary

OPT_OPTIONS = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "add_bos_token": True}


def assert_same_ids(tokenizer, reference, texts):
    for text, expected in zip(texts, reference(texts).input_ids, strict=True):
        actual = tokenizer.prefix_ids + tokenizer.encode(text) + tokenizer.suffix_ids
        assert actual == expected, ascii(text[:300])


def assert_files_match_transformers(directory, texts):
    reference = hf.AutoTokenizer.from_pretrained(directory)
    tokenizer = build_any_tokenizer(read_tokenizer(ModelDirectory(directory), "BertTokenizer"))
    assert_same_ids(tokenizer, reference, texts)

    pair = ["we the people of the world", "peace"]
    dataset = TextClassificationDataset(TextSplit([pair], np.zeros(1, int)), tokenizer, 7)
    expected = reference(*pair, truncation=True, max_length=7).input_ids
    assert dataset[[0]].inputs[0, :, 0].tolist() == expected


@pytest.mark.parametrize("lowercase", [True, False])
def test_own_wordpiece_matches_transformers(lowercase):
    reference = train_tokenizer("wordpiece", "tokenizer", do_lower_case=lowercase)
    tokens = Path("tokenizer/vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")

    tokenizer = build_tokenizer(describe_wordpiece(tokens, lowercase), strip_accents=lowercase)

    assert_same_ids(tokenizer, reference, [get_corpus_text()[:50_000], *generate_texts(3000)])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("wordpiece", {}, id="bert"),
        pytest.param(
            "wordpiece",
            {"do_lower_case": False, "tokenize_chinese_chars": False, "truncation_side": "left"},
            id="bert-options",
        ),
        pytest.param("bpe", {}, id="gpt2"),
        pytest.param("bpe", {"add_prefix_space": True}, id="prefix-space"),
        pytest.param("bpe", OPT_OPTIONS, id="opt"),
    ],
)
def test_pretrained_ids_match_transformers_with_added_tokens(kind, options):
    tokenizer = train_tokenizer(kind, "legacy", **options)
    update_json("legacy/tokenizer_config.json", **options)
    Path("legacy/added_tokens.json").write_text(json.dumps({"covid19": len(tokenizer)}))
    Path("legacy/special_tokens_map.json").write_text('{"additional_special_tokens": ["<e1>"]}')
    tokenizer.add_tokens(["covid19", hf.AddedToken("ple", single_word=True, lstrip=True)])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<e1>"]})
    tokenizer.save_pretrained("saved")
    tokenizer.add_tokens(["new york"])
    tokenizer.save_pretrained("generic")
    update_json("generic/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    texts = ["a COVID19 covid19s  <e1> b<E1> new york ple people", *generate_texts(500)]

    for directory in ("legacy", "saved", "generic"):
        assert_files_match_transformers(directory, texts)


def test_unsupported_tokenizer_class_is_rejected():
    Path("tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')

    assert "BertJapaneseTokenizer" in get_user_error(open_vocabulary, ".")


def test_learned_vocabulary_keeps_marks():
    words = ["फूल", "फल", "ไม้", "ไม", "が", "か", "má", "ma", "한국"]
    Path("words.txt").write_text(" ".join(words), "utf-8")

    tokenizer = build_tokenizer(learn_vocabulary(Corpus("words.txt"), 100))

    assert [tokenizer.decode_token(*tokenizer.encode(word)) for word in words] == words


def test_vocabulary_without_marks_strips_accents():
    tokenizer = build_tokenizer(describe_wordpiece([*BERT_SPECIAL_TOKENS, "cafe"], lowercase=True))

    assert tokenizer.encode("Café") == [len(BERT_SPECIAL_TOKENS)]


@pytest.mark.download
@pytest.mark.parametrize("name", [REAL_BERT, REAL_GPT2])
def test_ids_match_transformers_on_real_vocabularies(name):
    default_class = "BertTokenizer" if name == REAL_BERT else "GPT2Tokenizer"
    description = read_tokenizer(HubDirectory(name), default_class)
    texts = get_corpus_text().split("\n\n") + generate_texts(30_000)
    for character in list_stable_characters():
        if ord(character) < 0x30000:
            texts.append(f"a{character}b {character}")
    long_word = "".join(random.Random(0).choices("etaoin", k=100_000))
    texts.append(long_word)

    assert_same_ids(build_any_tokenizer(description), hf.AutoTokenizer.from_pretrained(name), texts)


def test_learned_vocabulary_covers_its_corpus_compactly(corpus_path):
    corpus = Corpus(str(corpus_path))
    word_count = len(corpus_path.read_text("utf-8").split())

    description = learn_vocabulary(corpus, 600)

    token_ids = load_tokens(corpus, description).read()
    assert len(description["ids"]) == 600
    assert UNK_ID not in token_ids
    assert len(token_ids) < 2.2 * word_count


def test_vocabulary_is_learned_from_every_small_file():
    words = [f"word{index}" for index in range(40)]
    Path("notes").mkdir()
    for index, word in enumerate(words):
        Path(f"notes/{index}.txt").write_text(word)

    description = learn_vocabulary(Corpus("notes"), 200)

    assert set(words) <= description["ids"].keys()


def test_cased_vocabulary_file_with_bom_and_crlf_is_used_unchanged():
    tokens = [*BERT_SPECIAL_TOKENS, "Ab", "##c"]
    Path("vocab.txt").write_text("\n".join(tokens), "utf-8-sig", newline="\r\n")

    tokenizer = build_tokenizer(open_vocabulary("vocab.txt"))

    assert tokenizer.encode("Abc ab") == [tokens.index("Ab"), tokens.index("##c"), UNK_ID]


def test_vocabulary_file_without_special_tokens_is_rejected():
    Path("vocab.txt").write_text("a\nb\n")

    assert "[PAD]" in get_user_error(open_vocabulary, "vocab.txt")
