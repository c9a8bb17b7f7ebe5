"""Figures 1 and 3 for any image or text model that transformers loads. It needs that package.

python examples/any_model.py facebook/dinov2-small FacebookAI/roberta-base --out runs/any
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from bamboo import UserError
from bamboo.analysis.inputs import ModelInputs, check_text_source, select_images, select_sequences
from bamboo.analysis.settings import validate_labels
from bamboo.analysis.statistics import LayerMetrics, Modality
from bamboo.images.decoding import PixelConversion, to_pil_image
from bamboo.outputs import claim_outputs
from bamboo.plotting.canvas import list_figure_files
from bamboo.text.tokenizers import Tokenizer
from bamboo.train.cli import run_cli
from bamboo.train.flags import parse_flags
from bamboo.train.runtime import select_device
lazy import analyze  # when this file is run by its path, importing bamboo puts it on sys.path

MAX_PREFIX_TOKENS = 9  # before an image's patches: a class token and up to 8 registers


def load_model(name: str) -> Any:
    model, loading_info = transformers.AutoModel.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    for key in loading_info["missing_keys"]:
        # Only a block's keys have an index. A missing head or pooler is never measured.
        if any(part.isdigit() for part in key.split(".")):
            raise ValueError(f"its files lack the weight {key}, which would be random")
    model = getattr(model, "vision_model", model)  # CLIP's image tower
    model.config.mask_ratio = 0.0  # an MAE would otherwise mask most patches
    return model.float().eval()


def compute_hidden_states(model: Any, example: Tensor) -> list[Tensor]:
    """Return each block's output for one `example`, as (1, T, D)."""
    encoder = model
    if model.config.is_encoder_decoder:
        encoder = model.get_encoder()
    hidden_states = []

    def record_output(block: nn.Module, inputs: object, output: Any) -> None:
        if isinstance(output, tuple):
            output = output[0]
        is_channels_first = output.ndim == 4 and output.shape[1] != output.shape[2]
        if is_channels_first:  # a feature map, (1, D, rows, columns)
            hidden_states.append(output.flatten(2).mT)
        else:
            hidden_states.append(output.reshape(1, -1, output.shape[-1]))

    with ExitStack() as hooks:
        for block in find_blocks(encoder):
            hooks.enter_context(block.register_forward_hook(record_output))
        if example.is_floating_point():  # pixels enter the whole model, which embeds them
            model(example.to(model.device))
        else:
            encoder(example.to(model.device))
    return hidden_states


def find_blocks(encoder: nn.Module) -> nn.ModuleList | nn.Sequential:
    """Return the list of modules with the most parameters."""
    containers = [x for x in encoder.modules() if isinstance(x, nn.ModuleList | nn.Sequential)]
    return max(containers, key=count_parameters)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def get_patch_tokens(hidden_states: Tensor) -> Tensor:
    """Return the last tokens of `hidden_states` that form a square grid."""
    token_count = hidden_states.shape[1]
    prefix_count = token_count - math.isqrt(token_count) ** 2
    if prefix_count > MAX_PREFIX_TOKENS:
        raise ValueError(f"cannot tell which of its {token_count} tokens are patches")
    return hidden_states[:, prefix_count:]


# The inputs are those of analyze.py, one at a time, through the model's own preprocessing.


def load_image_inputs(name: str, config: Any, cfg: analyze.Settings) -> ModelInputs:
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"

    def preprocess(image: Image.Image) -> Tensor:
        pixels = processor(image.convert(mode), return_tensors="pt").pixel_values
        size = min(pixels.shape[2:])
        return pixels[:, :, :size, :size]  # square, so that the patches form a square grid

    image_size = preprocess(Image.new("RGB", (256, 256))).shape[3]
    patch_size = getattr(config, "patch_size", 16)
    grid = 14  # an estimate is enough: it only sets the default number of images
    if isinstance(patch_size, int):
        grid = max(1, image_size // patch_size)
    images, description = select_images(
        cfg.data,
        cfg.samples,
        image_size=image_size,
        patch_count=grid**2,
        pixel_conversion=PixelConversion(),
        encoding=cfg.encoding,
    )

    def iterate_batches() -> Iterator[Tensor]:
        for index in range(len(images)):
            pixels = images.read(index)
            if pixels is not None:  # an unreadable image is skipped
                yield preprocess(to_pil_image(pixels))

    return ModelInputs(iterate_batches, description)


class TransformersTokenizer(Tokenizer):
    """A tokenizer of transformers, with the part of Bamboo's interface that analysis uses."""

    def __init__(self, name: str) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.tokenizer: Any = tokenizer
        self.ids = {}
        if self.tokenizer.unk_token:
            self.ids["[UNK]"] = self.tokenizer.unk_token_id

        # The special tokens are those that it adds around a text.
        text_ids = self.encode("a")
        if not text_ids or text_ids == [self.tokenizer.unk_token_id]:
            raise UserError(f"{name} has no tokenizer files")
        all_ids = self.tokenizer.encode("a")
        start = all_ids.index(text_ids[0])
        self.prefix_ids = all_ids[:start]
        self.suffix_ids = all_ids[start + len(text_ids) :]

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def load_text_inputs(
    tokenizer: TransformersTokenizer, config: Any, cfg: analyze.Settings
) -> ModelInputs:
    max_length = getattr(config, "max_position_embeddings", -1)
    if max_length <= 0:  # it has no table of absolute positions
        max_length = 128
    max_length = min(max_length, tokenizer.tokenizer.model_max_length)
    input_ids, description = select_sequences(
        cfg.text, cfg.samples, tokenizer, max_length, cfg.encoding, cfg.text_column
    )
    return ModelInputs(lambda: iter(input_ids.split(1)), description)


def measure_model(name: str, label: str, cfg: analyze.Settings) -> LayerMetrics:
    model = load_model(name).to(select_device(cfg.device))
    is_text_model = model.main_input_name == "input_ids"
    if is_text_model:
        check_text_source(name, cfg)
        tokenizer = TransformersTokenizer(name)
        inputs = load_text_inputs(tokenizer, model.config, cfg)
    else:
        inputs = load_image_inputs(name, model.config, cfg)

    modality: Modality = "text" if is_text_model else "images"
    metrics = LayerMetrics(name, label, modality, input_description=inputs.description)
    for example in inputs.iterate_batches():
        all_hidden_states = compute_hidden_states(model, example)
        width = all_hidden_states[-1].shape[2]
        metrics.shape = f"{len(all_hidden_states)} layers of width {width}"
        for layer, hidden_states in enumerate(all_hidden_states):
            if is_text_model:  # without the first token and the closing special tokens
                end = example.shape[1] - len(tokenizer.suffix_ids)
                hidden_states = hidden_states[:, 1:end]
            else:
                hidden_states = get_patch_tokens(hidden_states)
            metrics.add(layer, analyze.compute_measures(hidden_states))
    analyze.drop_rare_outlier_values(metrics)
    return metrics


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(analyze.InputSettings, __doc__, argv, positional=["models"])
    cfg = analyze.Settings(**flags)
    cfg.labels = cfg.labels or cfg.models
    validate_labels(cfg)
    claim_outputs(Path(cfg.out), list_figure_files("figure1", "figure3", with_csv=True))

    all_metrics = []
    for name, label in zip(cfg.models, cfg.labels, strict=True):
        try:
            all_metrics.append(measure_model(name, label, cfg))
        except (OSError, ValueError, TypeError, AttributeError, ImportError, RuntimeError) as error:
            first_line = str(error).split("\n")[0]
            raise UserError(f"cannot measure {name}: {first_line}") from error
    analyze.draw_figure1(cfg, all_metrics)
    analyze.draw_figure3(cfg, all_metrics)


if __name__ == "__main__":
    run_cli(main, memory_advice="try --device cpu, or a smaller model")
