"""Small random Hugging Face models and tokenizers, saved as the Hub stores them."""

import json
import random
import shutil
import sys
import unicodedata
from functools import cache
from pathlib import Path
from string import ascii_lowercase

import timm
import tokenizers
import torch
import transformers as hf
from PIL import Image

import pretrain_mae
from bamboo.images.datasets import ValidationImageDataset
from bamboo.pretrained import load_encoder, open_checkpoint
from bamboo.text.tokenizers import BERT_SPECIAL_TOKENS
from support.datasets import list_images, read_speeches, write_photos
from support.runs import randomize_parameters

REAL_VIT = "google/vit-base-patch16-224"
REAL_MAE = "facebook/vit-mae-base"
REAL_BERT = "google-bert/bert-base-uncased"
REAL_GPT2 = "openai-community/gpt2"
REAL_MODELS = [REAL_VIT, REAL_MAE, REAL_BERT, REAL_GPT2]
REAL_TIMM_VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"

MODEL_SHAPE = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 3}
TEXT_MODEL_CONFIG = MODEL_SHAPE | {"vocab_size": 300, "max_position_embeddings": 40}
IMAGE_MODEL_CONFIG = MODEL_SHAPE | {"intermediate_size": 37, "image_size": 32, "patch_size": 8}
MAE_DECODER_CONFIG = {
    "decoder_hidden_size": 16,
    "decoder_num_hidden_layers": 2,
    "decoder_intermediate_size": 20,
    "decoder_num_attention_heads": 2,
}
MODEL_FACTORIES = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**IMAGE_MODEL_CONFIG, num_labels=5)),
    "vit-encoder": lambda: hf.ViTModel(hf.ViTConfig(**IMAGE_MODEL_CONFIG)),
    "mae": lambda: hf.ViTMAEForPreTraining(
        hf.ViTMAEConfig(**IMAGE_MODEL_CONFIG, **MAE_DECODER_CONFIG)
    ),
    "mae-encoder": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**IMAGE_MODEL_CONFIG)),
    "clip": lambda: hf.CLIPModel(
        hf.CLIPConfig(vision_config=IMAGE_MODEL_CONFIG, text_config=MODEL_SHAPE)
    ),
    "clip-vision": lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**IMAGE_MODEL_CONFIG)),
    "bert": lambda: hf.BertForPreTraining(hf.BertConfig(**TEXT_MODEL_CONFIG, intermediate_size=50)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT_MODEL_CONFIG)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**TEXT_MODEL_CONFIG, ffn_dim=50)),
}
TEXT_MODEL_KINDS = ("bert", "gpt2", "opt")

EDGE_CASE_STRINGS = [
    *("it's", "I'LL", "'re", "  ", "\t", "\n\n", "\r\n", " \n ", "\x00", "\x1c", "\x85", "\xa0"),
    *("\u2028", "\u200d", "\ufeff", "\ufffd", "ΟΔΟΣ", "İ", "ß", "ﬁ", "e\u0301", "한국어", "漢字"),
    *("½²Ⅷ", "٣", "_", "$^`", "3.14", "👩🏽‍🚀", "x" * 100, "y" * 101, "[MASK]", "<|endoftext|>"),
]


def assert_tokens_close(actual, expected):
    """Bound each token's relative error, so that outlier tokens cannot hide errors in others."""
    relative_errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert relative_errors.max() < 1e-4


def assert_preprocessing_matches(model_name, processor, photo_directory):
    """Compare Bamboo's input pixels for `model_name` with those of a transformers `processor`."""
    image_config = load_encoder(open_checkpoint(model_name)).image
    write_photos(photo_directory, count=4)
    dataset = ValidationImageDataset(list_images(photo_directory), image_config)
    actual = dataset[range(4)].to(torch.device("cpu")).inputs

    images = [Image.open(photo_directory / f"{index}.png") for index in range(4)]
    if image_config.channels == 1:
        images = [image.convert("L") for image in images]
    expected = processor(images, return_tensors="pt").pixel_values

    # In 8-bit levels. Each of the two passes of a resize rounds to a whole level.
    errors = (actual - expected).abs() * 255 * min(image_config.std)
    assert errors.max() < 2.1
    assert errors.mean() < 0.1


def load_pretrained_mae(model_name):
    """Return the MAE that `pretrain_mae.py --init model_name` starts from."""
    cfg, checkpoint = pretrain_mae.parse_settings(["--init", str(model_name)])
    return pretrain_mae.load_mae(cfg, checkpoint).eval()


def update_json(path, **changes):
    contents = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps(contents | changes))


def save_random_model(kind, directory="model"):
    """Save a transformers model of `kind`, a key of MODEL_FACTORIES, and return it."""
    model = randomize_parameters(MODEL_FACTORIES[kind]()).eval()
    model.save_pretrained(directory)
    if kind not in TEXT_MODEL_KINDS:
        Path(directory, "preprocessor_config.json").write_text('{"do_resize": true}')
    return model


def save_model_with_preprocessor(kind, directory="model"):
    """Like `save_random_model`, with the files of a tokenizer or an image processor."""
    model = save_random_model(kind, directory)
    if kind == "bert":
        write_vocabulary(directory)
    elif kind in TEXT_MODEL_KINDS:
        write_byte_pair_files(directory, add_bos_token=kind == "opt")
    else:
        processor_class = hf.CLIPImageProcessor if "clip" in kind else hf.ViTImageProcessor
        size = {"height": 32, "width": 32}
        processor_class(size=size, crop_size=size).save_pretrained(directory)
    return model


def write_vocabulary(directory, extra_tokens=()):
    """Write a WordPiece vocab.txt with one token for each lowercase letter."""
    tokens = list(BERT_SPECIAL_TOKENS)
    for character in ascii_lowercase + ",.":
        tokens += [character, f"##{character}"]
    tokens += extra_tokens
    unused_count = TEXT_MODEL_CONFIG["vocab_size"] - len(tokens)
    tokens += [f"[unused{index}]" for index in range(unused_count)]
    Path(directory, "vocab.txt").write_text("\n".join(tokens) + "\n")


def write_byte_pair_files(directory, add_bos_token):
    """Write a byte-level BPE tokenizer with a single merge."""
    tokens = [
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        "<|endoftext|>",
        "</s>",
        "th",
    ]
    token_ids = {token: index for index, token in enumerate(tokens)}
    Path(directory, "vocab.json").write_text(json.dumps(token_ids))
    Path(directory, "merges.txt").write_text("#version: 0.2\nt h\n")
    options = {"bos_token": "</s>", "add_bos_token": True} if add_bos_token else {}
    Path(directory, "tokenizer_config.json").write_text(json.dumps(options))


def build_timm_vit(pool):
    """Return a random timm ViT, whose state dict has the layout of the official MAE files."""
    model = timm.models.VisionTransformer(
        img_size=32,
        patch_size=8,
        embed_dim=128,
        depth=2,
        num_heads=2,
        global_pool=pool,
        num_classes=7 if pool == "avg" else 0,
    )
    return randomize_parameters(model, 0.05).eval()


def record_block_outputs(model):
    """Return a list to which each block of a transformers `model` appends its output."""
    outputs = []

    def record_output(block, inputs, output):
        outputs.append(output[0] if isinstance(output, tuple) else output)

    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for block in blocks:
        block.register_forward_hook(record_output)
    return outputs


@cache
def get_corpus_text():
    return read_speeches(10**7)


@cache
def list_stable_characters():
    """Return the characters whose category has not changed since Unicode 3.2.

    Python and the tokenizers library use different Unicode versions, so others may differ.
    """
    characters = []
    for character in map(chr, range(sys.maxunicode + 1)):
        category = unicodedata.ucd_3_2_0.category(character)
        if category not in ("Cs", "Cn") and category == unicodedata.category(character):
            characters.append(character)
    return characters


def generate_texts(count):
    """Return `count` random mixes of words, edge cases and characters of every category."""
    characters_by_category = {}
    for character in list_stable_characters():
        characters_by_category.setdefault(unicodedata.category(character), []).append(character)
    words = get_corpus_text()[:20_000].split()
    pools = list(characters_by_category.values()) + 8 * [words, EDGE_CASE_STRINGS, [" "]]

    rng = random.Random(0)
    texts = []
    for _ in range(count):
        parts = [rng.choice(rng.choice(pools)) for _ in range(rng.randint(0, 12))]
        texts.append("".join(parts))
    return texts


def train_tokenizer(kind, directory, **options):
    """Train a small "wordpiece" or "bpe" tokenizer, and return it as a transformers tokenizer.

    `directory` gets its vocabulary files, and `directory`/json gets its tokenizer.json.
    """
    lines = get_corpus_text()[:100_000].split("\n") + generate_texts(500)
    if kind == "wordpiece":
        tokenizer_class = hf.BertTokenizer
        trainer = tokenizers.BertWordPieceTokenizer(lowercase=options.get("do_lower_case", True))
        trainer.train_from_iterator(
            lines, vocab_size=3000, min_frequency=1, limit_alphabet=2000, show_progress=False
        )
    else:
        tokenizer_class = hf.GPT2Tokenizer
        trainer = tokenizers.ByteLevelBPETokenizer()
        special_tokens = [options.get("bos_token", "<|endoftext|>")]
        trainer.train_from_iterator(
            lines, vocab_size=1000, special_tokens=special_tokens, show_progress=False
        )

    Path(directory).mkdir(exist_ok=True)
    trainer.save_model(directory)
    tokenizer = tokenizer_class.from_pretrained(directory, **options)
    tokenizer.save_pretrained(f"{directory}/json")
    shutil.copy(f"{directory}/json/tokenizer_config.json", directory)
    return tokenizer
