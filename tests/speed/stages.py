"""Each training stage in transformers or timm, with the shape, batches and loss of its script.

A stage takes the script's command-line arguments. Except for GLUE, it uses Bamboo's data loading,
so that only the model and the optimizer differ.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

# A peer's startup time includes only the library that it uses.
lazy import timm
lazy import transformers as hf

import finetune
import pretrain_bert
import pretrain_mae
import train_vit
from bamboo.images.data import load_image_data
from bamboo.text.glue import load_glue
from bamboo.text_data import load_text_data
from bamboo.train.batches import VALIDATION_SEED, sample_mask_noise
from bamboo.train.flags import parse_flags
from bamboo.train.loader import Loader
from bamboo.train.profiling import count_flops
from model import build_sincos_positions, get_default_head_count
from pretrain_bert import IGNORE_INDEX

BERT_BASE = "google-bert/bert-base-uncased"
GLUE_MAX_LENGTH = 128


@dataclass(frozen=True)
class Variant:
    """How a peer is implemented."""

    library: Literal["transformers", "timm"] = "transformers"
    use_bf16: bool = False
    fused_attention: bool = True
    compiled: bool = False
    sparse_logits: bool = False  # for BERT: compute logits only at the targets
    fixed_padding: bool = False  # for GLUE: pad to GLUE_MAX_LENGTH, not to the batch's longest

    def __str__(self):
        parts = [self.library, "bf16" if self.use_bf16 else "fp32"]
        if not self.fused_attention:
            parts.append("unfused")
        if self.compiled:
            parts.append("compiled")
        if self.sparse_logits:
            parts.append("sparse logits")
        if self.fixed_padding:
            parts.append(f"padded to {GLUE_MAX_LENGTH}")
        return ", ".join(parts)

    @property
    def attn_implementation(self):
        return "sdpa" if self.fused_attention else "eager"


def get_shape_options(depth, width, heads, prefix=""):
    """Return the fields of a transformers config that set the shape of a stack of blocks."""
    return {
        f"{prefix}num_hidden_layers": depth,
        f"{prefix}hidden_size": width,
        f"{prefix}num_attention_heads": heads or get_default_head_count(width),
        f"{prefix}intermediate_size": 4 * width,
    }


def get_image_options(image_config):
    return {
        "image_size": image_config.size,
        "patch_size": image_config.patch,
        "num_channels": image_config.channels,
    }


class Stage:
    """A subclass sets `cfg`, the script's settings, and `data`, its datasets."""

    def build_bamboo_model(self):
        """Return the model that the script trains, or None if the peer is pretrained."""
        raise NotImplementedError

    def build_peer_model(self, variant):
        raise NotImplementedError

    def make_example(self):
        """Return the arguments of Bamboo's model for one example."""
        raise NotImplementedError

    def compute_loss(self, model, batch, variant):
        """Return the peer's mean loss on `batch`, and the number of terms in that mean."""
        raise NotImplementedError

    def count_flops_per_example(self):
        forward_flops = count_flops(self.build_bamboo_model(), *self.make_example())
        return 3 * forward_flops  # backward costs two forward passes

    def iterate_training_batches(self, device):
        return Loader(device).load_batches(self.data.train, self.iterate_position_ranges())

    def iterate_position_ranges(self):
        for step in range(self.cfg.steps):
            yield range(step * self.cfg.batch_size, (step + 1) * self.cfg.batch_size)

    def get_mask_seed(self, model):
        return self.cfg.seed if model.training else VALIDATION_SEED


class MaeStage(Stage):
    def __init__(self, argv):
        self.cfg, _ = pretrain_mae.parse_settings(argv)
        self.data = load_image_data(self.cfg, use_labels=False)
        self.patch_count = self.data.image_config.grid**2

    def build_bamboo_model(self):
        return pretrain_mae.build_mae(self.cfg, self.data.image_config)

    def build_peer_model(self, variant):
        cfg = self.cfg
        decoder_options = get_shape_options(
            cfg.decoder_depth, cfg.decoder_width, cfg.decoder_heads, prefix="decoder_"
        )
        config = hf.ViTMAEConfig(
            **get_shape_options(cfg.depth, cfg.width, cfg.heads),
            **decoder_options,
            **get_image_options(self.data.image_config),
            mask_ratio=cfg.mask_ratio,
            norm_pix_loss=cfg.normalize_targets,
            attn_implementation=variant.attn_implementation,
        )
        model = hf.ViTMAEForPreTraining(config)

        # transformers 5.27 gives a new decoder a frozen position embedding of zeros, with which it
        # cannot learn.
        grid = self.data.image_config.grid
        model.decoder.decoder_pos_embed.data[0] = build_sincos_positions(grid, cfg.decoder_width)
        model.vit.embeddings.position_embeddings.data[0] = build_sincos_positions(grid, cfg.width)
        return model

    def make_example(self):
        return torch.zeros(1, *self.data.image_config.shape), torch.zeros(1, self.patch_count)

    def compute_loss(self, model, batch, variant):
        noise = sample_mask_noise(batch, self.patch_count, self.get_mask_seed(model))
        return model(batch.inputs, noise=noise).loss, len(batch.inputs)


class VitStage(Stage):
    def __init__(self, argv):
        self.cfg = train_vit.parse_settings(argv)
        self.data = load_image_data(self.cfg, use_labels=True)

    def build_bamboo_model(self):
        return train_vit.build_vit(self.cfg, self.data.image_config, len(self.data.classes))

    def build_peer_model(self, variant):
        cfg = self.cfg
        image_config = self.data.image_config
        if variant.library == "timm":
            timm.layers.set_fused_attn(variant.fused_attention)
            return timm.models.VisionTransformer(
                img_size=image_config.size,
                patch_size=image_config.patch,
                in_chans=image_config.channels,
                num_classes=len(self.data.classes),
                global_pool="avg",
                embed_dim=cfg.width,
                depth=cfg.depth,
                num_heads=cfg.heads or get_default_head_count(cfg.width),
                drop_path_rate=cfg.drop_path,
            )
        config = hf.ViTConfig(
            **get_shape_options(cfg.depth, cfg.width, cfg.heads),
            **get_image_options(image_config),
            num_labels=len(self.data.classes),
            attn_implementation=variant.attn_implementation,
        )
        return hf.ViTForImageClassification(config)

    def make_example(self):
        return (torch.zeros(1, *self.data.image_config.shape),)

    def compute_loss(self, model, batch, variant):
        output = model(batch.inputs)
        logits = output if variant.library == "timm" else output.logits
        label_smoothing = self.cfg.label_smoothing if model.training else 0.0
        loss = F.cross_entropy(logits, batch.labels, label_smoothing=label_smoothing)
        return loss, len(batch.inputs)


class BertStage(Stage):
    def __init__(self, argv):
        self.cfg = pretrain_bert.parse_settings(argv)
        self.data = load_text_data(self.cfg)
        self.tokenizer = self.data.tokenizer

    def build_bamboo_model(self):
        return pretrain_bert.build_bert(self.cfg, self.tokenizer.size)

    def build_peer_model(self, variant):
        cfg = self.cfg
        config = hf.BertConfig(
            **get_shape_options(cfg.depth, cfg.width, cfg.heads),
            vocab_size=self.tokenizer.size,
            max_position_embeddings=cfg.length,
            hidden_dropout_prob=cfg.dropout,
            attention_probs_dropout_prob=cfg.dropout,
            attn_implementation=variant.attn_implementation,
        )
        return hf.BertForMaskedLM(config)

    def make_example(self):
        batch = self.data.validation[[0]]
        return pretrain_bert.make_targets(batch, self.tokenizer, self.cfg, seed=0).model_inputs

    def compute_loss(self, model, batch, variant):
        """In eval mode only the [MASK] positions count, as in the script's `mask_loss`."""
        seed = self.get_mask_seed(model)
        lm_batch = pretrain_bert.make_targets(batch, self.tokenizer, self.cfg, seed)
        input_ids = lm_batch.input_ids
        labels = torch.full_like(input_ids, IGNORE_INDEX)
        labels.scatter_(1, lm_batch.target_indices, lm_batch.targets)
        if not model.training:
            labels[input_ids != self.tokenizer.ids["[MASK]"]] = IGNORE_INDEX

        is_target = labels != IGNORE_INDEX
        if variant.sparse_logits:
            hidden_states = model.bert(input_ids).last_hidden_state
            loss = F.cross_entropy(model.cls(hidden_states[is_target]), labels[is_target])
        else:
            loss = model(input_ids, labels=labels).loss
        return loss, is_target.sum()


class GlueStage(Stage):
    """BERT-base on shuffled batches, which transformers tokenizes and pads. It only trains."""

    def __init__(self, argv):
        flags = parse_flags(finetune.Settings, None, argv)
        self.cfg = finetune.Settings(**(finetune.get_paper_text_recipe(flags) | flags))
        self.tokenizer = hf.AutoTokenizer.from_pretrained(BERT_BASE)

        split = load_glue(self.cfg.task, self.cfg.data).train
        example_count = self.cfg.steps * self.cfg.batch_size
        shuffled = split[torch.randperm(len(split))[:example_count].numpy()]
        text_columns = zip(*shuffled.texts, strict=True)
        encoding = self.tokenizer(*text_columns, truncation=True, max_length=GLUE_MAX_LENGTH)
        self.examples = []
        for index in range(len(shuffled)):
            self.examples.append({name: values[index] for name, values in encoding.items()})
        self.labels = torch.from_numpy(shuffled.labels)

    def build_bamboo_model(self):
        return None

    def build_peer_model(self, variant):
        return hf.BertForSequenceClassification.from_pretrained(
            BERT_BASE, attn_implementation=variant.attn_implementation
        )

    def iterate_training_batches(self, device):
        """A batch is a range of indices, as its padding depends on the variant."""
        return self.iterate_position_ranges()

    def compute_loss(self, model, batch, variant):
        padding_options = {}
        if variant.fixed_padding:
            padding_options = {"padding": "max_length", "max_length": GLUE_MAX_LENGTH}
        examples = [self.examples[index] for index in batch]
        inputs = self.tokenizer.pad(examples, return_tensors="pt", **padding_options)
        labels = self.labels[batch].to(model.device)
        return model(**inputs.to(model.device), labels=labels).loss, len(batch)


STAGES = {"mae": MaeStage, "vit": VitStage, "bert": BertStage, "glue": GlueStage}
