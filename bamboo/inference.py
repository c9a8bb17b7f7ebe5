"""The model that `bamboo.load` returns: hidden states, attention maps and predictions.

Shapes are named as in model.py. docs/python.md has examples.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from bamboo import UserError
from bamboo.analysis.attention_maps import draw_image_attention, draw_text_attention
from bamboo.analysis.images import denormalize_image
from bamboo.attention_recorder import AttentionRecorder
from bamboo.hooks import map_block_outputs
from bamboo.images.datasets import ValidationImageDataset
from bamboo.images.inputs import load_single_image
from bamboo.pretrained import (
    Encoder,
    load_classifier,
    load_encoder,
    load_language_model,
    load_tokenizer,
    open_checkpoint,
)
from bamboo.terminal import warn_once
from bamboo.text.classification import TextClassificationDataset
from bamboo.text.labeled import TextSplit
from bamboo.text.tokenizers import Tokenizer
from bamboo.train.runtime import select_device
from model import Classifier, ImageConfig, ImageEncoder, LanguageModel, TextClassifier, TextEncoder

Input = str | tuple[str, str] | Path | Image.Image  # a text, a sentence pair or an image
LabelProbabilities = list[tuple[str, float]]


class Model(nn.Module):
    """A model in eval mode, from a run, a checkpoint, a Hugging Face directory or the Hub.

    Each method takes one input, preprocesses it as the model expects, and returns its result on
    the CPU. `pixels` and `heads` are the --pixels and --heads of a pretrained model whose files
    lack those settings.
    """

    def __init__(
        self,
        model: str | Path,
        device: str | torch.device | None = None,
        pixels: str | None = None,
        heads: int | None = None,
    ) -> None:
        super().__init__()
        self.name = str(model)
        self.device = select_device(str(device) if device else None)
        self.checkpoint = open_checkpoint(self.name, pixels, heads)
        self.encoder: Encoder = load_encoder(self.checkpoint)
        self.eval()

    @torch.no_grad()
    def layers(self, x: Input) -> Tensor:
        """Return the hidden states after each block, (depth, T, D), before any final norm."""
        hidden_states = self.map_hidden_states(Tensor.cpu, *self.prepare_inputs(x))
        return torch.cat(hidden_states)

    def attention(self, x: Input) -> Tensor:
        """Return the attention maps, (depth, H, T, T). Row i has the weights of query i."""
        return torch.cat(self.record_attention(x).maps)

    @torch.no_grad()
    def predict(self, x: Input, top: int = 5) -> LabelProbabilities | float:
        """Return the `top` most probable labels or tokens, or a regression model's value.

        A token classifier returns the most probable label of each token.
        """
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}")
        if self.checkpoint.kind in ("masked", "causal"):
            probabilities = self.compute_token_logits(x).softmax(dim=0)
            return select_top_labels(probabilities, self.tokenizer.decode_token, top)
        if self.checkpoint.tags is not None:
            return self.predict_tags(x, self.checkpoint.tags)

        if isinstance(self.encoder, ImageEncoder):
            inputs = self.prepare_image(x, self.encoder.image)
        else:
            dataset = self.make_classifier_dataset([self.validate_texts(x)])
            dataset.check_unknown_fraction()
            inputs = dataset[[0]].inputs
        logits = self.classifier(inputs.to(self.device))
        return self.decode_logits(logits[0].cpu(), top)

    def tokens(self, x: Input) -> list[str]:
        """Return a name for each of the T tokens: its text, or a patch's "row,column"."""
        inputs = self.prepare_inputs(x)
        if isinstance(self.encoder, TextEncoder):
            token_ids = inputs[0][0].tolist()
            return [self.tokenizer.decode_token(token_id) for token_id in token_ids]

        grid = self.encoder.image.grid
        sequence_length = self.encoder.embed_inputs(*inputs).shape[1]
        names = ["[CLS]"] * (sequence_length - grid**2)
        for row in range(grid):
            names += [f"{row},{column}" for column in range(grid)]
        return names

    def ordinary(self, tokens: Tensor) -> Tensor:
        """Return the patch or word tokens of (B or depth, T, D) `tokens`, as the figures measure.

        This drops [CLS], the final [SEP], and a causal model's first token, which attends only to
        itself.
        """
        if tokens.ndim > 3:
            raise UserError("ordinary takes the hidden states from layers, not attention maps")
        if tokens.ndim == 2:  # the output of one block
            return self.ordinary(tokens[None])[0]
        if isinstance(self.encoder, ImageEncoder):
            return self.encoder.get_patch_tokens(tokens)
        if self.tokenizer.suffix_ids:
            return tokens[:, 1:-1]
        return tokens[:, 1:]

    def draw_attention(self, x: Input) -> Image.Image:
        """Return an image of the attention maps of the first, middle and last block."""
        weights = self.attention(x)
        if isinstance(self.encoder, TextEncoder):
            return draw_text_attention(self.name, weights, self.tokens(x))

        image_config = self.encoder.image
        image = denormalize_image(self.prepare_image(x, image_config)[0], image_config)
        if self.checkpoint.pool == "class":
            weights = weights[:, :, :1]  # only the class token's query
        return draw_image_attention(self.name, weights, image, image_config.grid)

    # Running the encoder

    def map_hidden_states[Result](
        self, function: Callable[[Tensor], Result], *inputs: Tensor, layer_by_layer: bool = False
    ) -> list[Result]:
        """Return `function` of each block's (B, T, D) output, for images or unpadded token ids.

        With `layer_by_layer`, the device holds the weights of only one block at a time.
        """
        transformer = self.encoder.transformer

        def move_hidden_state(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return args[0].to(self.device), *args[1:]

        def load_block(block: nn.Module, args: object) -> None:
            block.to(self.device)

        def offload_block(block: nn.Module, args: object, output: Tensor) -> None:
            block.cpu()

        with ExitStack() as hooks:
            # The embeddings stay on their own device, which is normally the CPU.
            hooks.enter_context(transformer.register_forward_pre_hook(move_hidden_state))
            if layer_by_layer:
                for block in transformer.blocks:
                    hooks.enter_context(block.register_forward_pre_hook(load_block))
                    hooks.enter_context(block.register_forward_hook(offload_block))
            else:
                transformer.to(self.device)
            embedding_inputs = [tensor.to(self.encoder.positions.device) for tensor in inputs]
            return map_block_outputs(self.encoder, function, *embedding_inputs)

    def record_attention(self, x: Input) -> AttentionRecorder:
        """Return a recorder that holds each block's attention maps and keys for `x`."""
        with AttentionRecorder() as recorder:
            depth = len(self.layers(x))
        if len(recorder.maps) != depth:
            raise UserError(
                "attention maps need each block to call model.py's `attend` once, "
                f"but {depth} blocks made {len(recorder.maps)} calls"
            )
        return recorder

    # Preprocessing

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """As in transformers, it encodes a "[MASK]" in the text as that special token."""
        return load_tokenizer(self.checkpoint, special_tokens=True)

    @cached_property
    def training_tokenizer(self) -> Tokenizer:
        """As in training, where our WordPiece encodes a "[MASK]" as ordinary text."""
        return load_tokenizer(self.checkpoint)

    def prepare_inputs(self, x: Input) -> tuple[Tensor, ...]:
        """Return the encoder's arguments: (1, C, size, size) pixels, or (1, T) ids and segments."""
        device = self.encoder.positions.device
        if isinstance(self.encoder, ImageEncoder):
            return (self.prepare_image(x, self.encoder.image).to(device),)
        texts = self.validate_texts(x)
        dataset = make_text_dataset([texts], self.tokenizer, self.encoder.text.length)
        return dataset[[0]].inputs.to(device).unbind(2)

    def prepare_image(self, x: Input, image_config: ImageConfig) -> Tensor:
        """Return the normalized pixels of `x`, (1, C, size, size), on the CPU."""
        if not isinstance(x, str | Path | Image.Image):
            raise UserError(f"{self.name} takes a path or a PIL image, not {type(x).__name__}")
        images = load_single_image(x, self.checkpoint.pixel_conversion)
        batch = ValidationImageDataset(images, image_config)[[0]]
        return batch.to(torch.device("cpu")).inputs

    def validate_texts(self, x: Input) -> list[str]:
        """Return the one or two texts of `x`."""
        if isinstance(x, str):
            texts = [x]
        elif isinstance(x, tuple) and len(x) == 2 and all(isinstance(text, str) for text in x):
            texts = list(x)
        else:
            raise UserError(f"{self.name} takes a text or a tuple of two, not {type(x).__name__}")
        if not "".join(texts).strip():
            raise UserError("the text is empty")
        return texts

    def make_classifier_dataset(self, examples: list[list[str]]) -> TextClassificationDataset:
        """Tokenize `examples` as in fine-tuning, which may have had a lower maximum length."""
        assert isinstance(self.encoder, TextEncoder)
        max_length = self.encoder.text.length
        if self.checkpoint.text_task is not None:
            max_length = self.checkpoint.text_task.length
        return make_text_dataset(examples, self.training_tokenizer, max_length)

    # Heads

    @cached_property
    def classifier(self) -> Classifier | TextClassifier:
        if self.checkpoint.classes is None:
            raise UserError(f"{self.name} has no classifier; fine-tune or --probe it first")
        classifier = load_classifier(self.checkpoint, self.encoder)
        return classifier.to(self.device).eval()

    @cached_property
    def language_model(self) -> LanguageModel:
        assert isinstance(self.encoder, TextEncoder)
        language_model = load_language_model(self.checkpoint, self.encoder)
        return language_model.to(self.device).eval()

    def decode_logits(self, logits: Tensor, top: int) -> LabelProbabilities | float:
        """Return the prediction for the classifier's `logits` of one input."""
        checkpoint = self.checkpoint
        if checkpoint.classes:
            probabilities = logits.sigmoid() if checkpoint.multi_label else logits.softmax(dim=0)
            return select_top_labels(probabilities, checkpoint.classes.__getitem__, top)

        if checkpoint.label_scale is not None:
            mean, std = checkpoint.label_scale
            return float(mean + std * logits.item())
        if checkpoint.text_task is None or not checkpoint.text_task.task:  # GLUE's are not scaled
            warn_once("note: this model has no label scale, so its predictions are z-scores")
        return logits.item()

    def compute_token_logits(self, x: Input) -> Tensor:
        """Return the logits over the vocabulary for the [MASK] in `x`, or for its next token."""
        target_index = self.find_target_index(x)
        language_model = self.language_model
        input_ids, segment_ids = self.prepare_inputs(x)
        target_indices = torch.tensor([[target_index]])
        logits, _ = language_model(
            input_ids.to(self.device), segment_ids.to(self.device), target_indices.to(self.device)
        )
        return logits[0, 0].cpu()

    def find_target_index(self, x: Input) -> int:
        """Return the index of the [MASK] in `x`, or for a causal model, of its last text token."""
        assert isinstance(self.encoder, TextEncoder)
        tokens = self.tokens(x)
        suffix_length = len(self.tokenizer.suffix_ids)
        special_token_count = len(self.tokenizer.prefix_ids) + suffix_length
        max_token_count = self.encoder.text.length - special_token_count
        if isinstance(x, str) and len(self.tokenizer.encode(x)) > max_token_count:
            raise UserError(f"the text is too long: {self.name} takes {max_token_count} tokens")

        if self.encoder.config.causal:
            return len(tokens) - suffix_length - 1
        mask_count = tokens.count("[MASK]")
        if mask_count != 1:
            raise UserError(f"{self.name} needs exactly one [MASK] in the text, not {mask_count}")
        return tokens.index("[MASK]")

    def predict_tags(self, x: Input, tags: list[str]) -> LabelProbabilities:
        """Return the most probable of `tags` for each token of `x`."""
        weights = self.checkpoint.weights
        hidden_states = self.layers(x)[-1]  # (T, D)
        logits = F.linear(hidden_states, weights["head.weight"], weights["head.bias"])
        predictions = []
        for probabilities in logits.softmax(dim=1):
            predictions += select_top_labels(probabilities, tags.__getitem__, 1)
        return predictions


def make_text_dataset(
    examples: list[list[str]], tokenizer: Tokenizer, max_length: int
) -> TextClassificationDataset:
    """Return a dataset of unlabeled `examples`, and warn if any exceeds `max_length` tokens."""
    split = TextSplit(examples, np.zeros(len(examples), int))
    dataset = TextClassificationDataset(split, tokenizer, max_length)
    if dataset.truncated_count:
        counts = f"{dataset.truncated_count:,} of {len(examples):,}"
        warn_once(f"{counts} texts were truncated to {max_length} tokens")
    return dataset


def select_top_labels(
    probabilities: Tensor, get_label: Callable[[int], str], top: int
) -> LabelProbabilities:
    """Return the `top` most probable labels, in descending order of probability."""
    indices = probabilities.argsort(descending=True, stable=True)[:top]
    return [(get_label(index), probabilities[index].item()) for index in indices.tolist()]
