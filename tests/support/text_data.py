"""Synthetic text data: a vocabulary of integers, and GLUE tasks in the official file layouts."""

import random
from pathlib import Path

from bamboo.text.corpus import Corpus
from bamboo.text.pretraining import PretrainingDataset
from bamboo.text.token_cache import load_tokens
from bamboo.text.tokenizers import BERT_SPECIAL_TOKENS, build_tokenizer, describe_wordpiece
from support.datasets import read_speeches

INTEGER_VOCABULARY = describe_wordpiece(
    [*BERT_SPECIAL_TOKENS, ".", *map(str, range(2000))], lowercase=True
)
INTEGER_TOKENIZER = build_tokenizer(INTEGER_VOCABULARY)
UNK_ID = 1
SEP_ID = 3
MASK_ID = 4
PERIOD_ID = 5
FIRST_INTEGER_ID = 6  # the integer n has the id FIRST_INTEGER_ID + n

WORDS = read_speeches(3000)[:3000].replace('"', "").split()

# The official columns. The suffixes =A, =B and =L mark the two texts and the label.
GLUE_HEADERS = {
    "CoLA": "source,=L,mark,=A",
    "MNLI": (
        "index,promptID,pairID,genre,sentence1_binary_parse,sentence2_binary_parse,"
        "sentence1_parse,sentence2_parse,sentence1=A,sentence2=B,label1,gold_label=L"
    ),
    "MRPC": "Quality=L,#1 ID,#2 ID,#1 String=A,#2 String=B",
    "QNLI": "index,question=A,sentence=B,label=L",
    "QQP": "id,qid1,qid2,question1=A,question2=B,is_duplicate=L",
    "RTE": "index,sentence1=A,sentence2=B,label=L",
    "SST-2": "sentence=A,label=L",
    "STS-B": "index,genre,filename,year,old_index,source1,source2,sentence1=A,sentence2=B,score=L",
}
GLUE_LABELS = {
    "CoLA": ["0", "1"],
    "MNLI": ["contradiction", "entailment", "neutral"],
    "MRPC": ["0", "1"],
    "QNLI": ["entailment", "not_entailment"],
    "QQP": ["0", "1"],
    "RTE": ["entailment", "not_entailment"],
    "SST-2": ["0", "1"],
    "STS-B": ["0.000", "2.500", "5.000"],
}
GLUE_ROW_COUNT = 24


def load_pair_dataset(path, length, description=INTEGER_VOCABULARY):
    """Return the training sentence pairs of the corpus at `path`."""
    tokens = load_tokens(Corpus(str(path)), description)
    tokenizer = build_tokenizer(description)
    return PretrainingDataset(tokens, tokenizer, length, next_sentence=True, tuning=False, seed=0)


def write_glue_task(name, line_separator="\n", **write_options):
    """Write the files of glue/`name`, and return the texts and the label indices of train.tsv.

    `write_options` are passed to `Path.write_text`.
    """
    directory = Path("glue", name)
    directory.mkdir(parents=True, exist_ok=True)
    validation_splits = ["dev_matched", "dev_mismatched"] if name == "MNLI" else ["dev"]
    rng = random.Random(0)
    for split in [*validation_splits, "train"]:
        lines, texts, label_indices = generate_glue_split(name, split, rng)
        (directory / f"{split}.tsv").write_text(line_separator.join(lines), **write_options)
    return texts, label_indices


def generate_glue_split(name, split, rng):
    """Return the lines of one file, with its texts and its label indices."""
    header = GLUE_HEADERS[name]
    if split != "train":  # MNLI's validation files have more annotator labels
        header = header.replace("label1", "label1,label2,label3")
    column_names = [column.partition("=")[0] for column in header.split(",")]
    roles = [column.partition("=")[2] for column in header.split(",")]

    lines = []
    if name != "CoLA":  # its files have no header row
        lines.append("\t".join(column_names))
    texts = []
    label_indices = []
    for row_index in range(GLUE_ROW_COUNT):
        label_index = row_index % len(GLUE_LABELS[name])
        cells = {
            "A": generate_unbalanced_quote(rng),
            "B": generate_unbalanced_quote(rng),
            "L": GLUE_LABELS[name][label_index],
        }
        lines.append("\t".join(cells.get(role, "-") for role in roles))
        texts.append([cells[role] for role in roles if role in ("A", "B")])
        label_indices.append(label_index)
    return lines, texts, label_indices


def generate_unbalanced_quote(rng):
    """Return a text that opens a quotation and does not close it, as some of GLUE's do."""
    return '"' + " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))
