"""The transformer that every stage trains, with its image and text encoders and their heads.

All stages share this stack of blocks, so only the training objective differs between them.

Shapes: B batch size, T sequence length, D hidden size, H attention heads, C image channels,
N patches in an image, P values in a patch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Other papers' blocks (docs/blocks.md). A lazy import (Python 3.15) runs on first use.
lazy from bamboo.blocks.registry import find_block_class

USE_FUSED_ATTENTION = True  # set it to False to edit the formula in `attend`
# The deep, narrow shapes of the paper's Table 2
PAPER_SHAPES = {
    "base": {"depth": 48, "width": 384},
    "large": {"depth": 48, "width": 768},
    "huge": {"depth": 64, "width": 896},
}


def sigmoid_gelu(x: Tensor) -> Tensor:
    """CLIP's approximation of the GELU."""
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "tanh_gelu": partial(F.gelu, approximate="tanh"),
    "sigmoid_gelu": sigmoid_gelu,
    "relu": F.relu,
}


@dataclass(frozen=True)
class Config:
    """The architecture. A checkpoint stores it, so give a new field a default."""

    depth: int  # number of blocks
    width: int  # hidden size
    heads: int  # number of attention heads
    block: str = "standard"  # a key of BLOCKS, or a block of docs/blocks.md
    norm: str = "pre"  # "pre" for pre-LN, "post" for post-LN
    input_norm: bool = False  # a LayerNorm after the embeddings
    eps: float = 1e-6  # of every LayerNorm
    activation: str = "gelu"  # a key of ACTIVATIONS
    mlp_ratio: float = 4
    causal: bool = False  # a token attends to no later token
    dropout: float = 0.0
    drop_path: float = 0.0  # stochastic depth of the last block; it is 0 at the first
    patch_norm: bool = False  # a LayerNorm on each side of the patch embedding
    sparsity: float = 0.1  # L1 penalty, for a block that does sparse coding

    @property
    def mlp_width(self) -> int:
        return round(self.mlp_ratio * self.width)


def get_default_head_count(width: int) -> int:
    """Return max(4, width // 64), as in Table 1, reduced until it divides `width`."""
    head_count = max(4, width // 64)
    while width % head_count != 0:
        head_count -= 1
    return head_count


def make_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def make_norm(config: Config) -> nn.Module:
    return nn.LayerNorm(config.width, eps=config.eps)


def make_final_norm(config: Config) -> nn.Module:
    """Return the norm between the stack and a head. A post-LN stack already ends in one."""
    if config.norm == "post":
        return nn.Identity()
    return make_norm(config)


def gather_tokens(x: Tensor, indices: Tensor) -> Tensor:
    """Select each sequence's own tokens: (B, T, D) and (B, K) to (B, K, D)."""
    indices = indices[:, :, None].expand(-1, -1, x.shape[2])
    return x.gather(1, indices)


# --------------------------------------------------------------------------------------------------
# The transformer


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, D) to (B, H, T, D / H)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def attend(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, dropout: float = 0.0
) -> Tensor:
    """Return multi-head attention, softmax(q k^T / sqrt(D / H)) v, for (B, T, D) inputs.

    `mask` is True where a query may attend to a key.
    """
    q = split_heads(q, heads)  # (B, H, T, D / H)
    k = split_heads(k, heads)
    v = split_heads(v, heads)

    # Both branches compute the same. The fused kernel never stores the T x T weights, and is the
    # faster one except for short sequences in bf16 on a CPU.
    is_formula_faster = k.is_cpu and k.dtype == torch.bfloat16 and k.shape[2] <= 512
    use_fused = USE_FUSED_ATTENTION and not is_formula_faster
    if use_fused:
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout)
    else:
        scores = (q / math.sqrt(q.shape[3])) @ k.mT  # (B, H, T, T)
        if mask is not None:
            mask_bias = torch.where(mask, 0, -1e9)
            scores = scores + mask_bias.to(scores.dtype)
        weights = scores.softmax(dim=3)
        y = F.dropout(weights, dropout) @ v

    return y.transpose(1, 2).flatten(2)  # (B, T, D)


class Attention(nn.Module):
    """Self-attention. It averages tokens, and is the only part of a block that mixes them."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = make_linear(config.width, 3 * config.width)
        self.out = make_linear(config.width, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=2)  # each (B, T, D)
        attention_dropout = self.dropout.p if self.training else 0.0
        y = attend(q, k, v, self.heads, mask, attention_dropout)
        return self.dropout(self.out(y))


class MLP(nn.Module):
    """The feed-forward network. It transforms each token on its own."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.up = make_linear(config.width, config.mlp_width)
        self.activation = ACTIVATIONS[config.activation]
        self.out = make_linear(config.mlp_width, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        x = self.activation(x)
        x = self.out(x)
        return self.dropout(x)


class DropPath(nn.Module):
    """Stochastic depth: in training, drop a residual branch for some examples of the batch."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.is_enabled = config.drop_path > 0
        drop_prob = config.drop_path * layer / max(1, config.depth - 1)
        # A tensor, because torch.compile would recompile each block for its own Python float.
        self.keep_prob = nn.Buffer(torch.tensor(1 - drop_prob), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.is_enabled):
            return x
        keep_mask = torch.rand(x.shape[0], 1, 1, device=x.device) < self.keep_prob
        return x * (keep_mask / self.keep_prob)


class Block(nn.Module):
    """Attention and then an MLP, each with a residual connection and a LayerNorm."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.post_norm = config.norm == "post"
        self.norm1 = make_norm(config)
        self.attention = Attention(config)
        self.norm2 = make_norm(config)
        self.mlp = MLP(config)
        self.drop_path = DropPath(config, layer)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.post_norm:
            x = self.norm1(x + self.drop_path(self.attention(x, mask)))
            x = self.norm2(x + self.drop_path(self.mlp(x)))
        else:
            x = x + self.drop_path(self.attention(self.norm1(x), mask))
            x = x + self.drop_path(self.mlp(self.norm2(x)))
        return x


# The choices of --block. For a block of your own, write its class above and add it here.
BLOCKS: dict[str, type[nn.Module]] = {
    "standard": Block,
}


def get_block_class(name: str) -> type[nn.Module]:
    if name in BLOCKS:
        return BLOCKS[name]
    return find_block_class(name)


class Transformer(nn.Module):
    """A stack of blocks, from (B, T, D) to (B, T, D). The final norm belongs to the head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.attention_window: int | None = None  # the radius of sliding-window attention
        block_class = get_block_class(config.block)
        self.blocks = nn.ModuleList(block_class(config, layer) for layer in range(config.depth))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` broadcasts to (B, 1, T, T). A padding mask is (B, 1, 1, T)."""
        mask = self.build_attention_mask(x, mask)
        for block in self.blocks:
            x = block(x, mask)
        return x

    def build_attention_mask(self, x: Tensor, mask: Tensor | None) -> Tensor | None:
        """Combine `mask` with the attention window and the causal mask."""
        T = x.shape[1]
        window = self.attention_window or T
        if window >= T and not self.config.causal:
            return mask
        lookahead = 0 if self.config.causal else window
        band = torch.ones(T, T, dtype=torch.bool, device=x.device)
        band = band.triu(-window).tril(lookahead)
        if mask is None:
            return band
        return band & mask

    def scale_residual_init(self) -> None:
        """Divide each residual branch's output projection by sqrt(2 depth), as GPT-2 does.

        The sum of the 2 x depth branches then starts with the same variance at any depth. An
        output projection is a layer that is named `out`.
        """
        for name, parameter in self.named_parameters():
            if name.endswith("out.weight"):
                parameter.data /= math.sqrt(2 * self.config.depth)


# --------------------------------------------------------------------------------------------------
# Images


@dataclass(frozen=True)
class ImageConfig:
    """The input of an image model, and its preprocessing."""

    size: int  # height and width of the image, in pixels
    patch: int  # height and width of a patch
    mean: tuple[float, ...]  # per channel: the model's input is (pixel / 255 - mean) / std
    std: tuple[float, ...]
    center: float = 1.0  # fraction of the short side that the center crop keeps in evaluation
    squash: bool = False  # resize to a square first, ignoring the aspect ratio
    resample: int = 3  # Pillow's resampling filter: 2 is bilinear, 3 is bicubic

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def grid(self) -> int:
        """The number of patches along one side."""
        return self.size // self.patch

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """(B, C, size, size) to (B, N, P), in row-major order with the channels last."""
    patches = images.unfold(2, patch_size, patch_size)
    patches = patches.unfold(3, patch_size, patch_size)  # (B, C, grid, grid, patch, patch)
    patches = patches.permute(0, 2, 3, 4, 5, 1)  # (B, grid, grid, patch, patch, C)
    return patches.flatten(3).flatten(1, 2)


def build_sincos_positions(grid: int, width: int) -> Tensor:
    """Return the 2D sinusoidal position embedding, (1 + N, D). The class token's row is zero."""
    frequency_count = width // 4
    frequencies = 10000 ** -(torch.arange(frequency_count) / frequency_count)
    patch_indices = torch.arange(grid * grid)[:, None]
    column_angles = patch_indices % grid * frequencies  # (N, D / 4)
    row_angles = patch_indices // grid * frequencies
    quarters = [column_angles.sin(), column_angles.cos(), row_angles.sin(), row_angles.cos()]
    patch_positions = torch.cat(quarters, dim=1)  # (N, D)
    return torch.cat([torch.zeros(1, width), patch_positions])


class ImageEncoder(nn.Module):
    """The ViT backbone, which the classifier and the MAE share: a class token and N patches."""

    def __init__(self, config: Config, image: ImageConfig) -> None:
        super().__init__()
        self.config = config
        self.image = image
        P = image.patch**2 * image.channels
        D = config.width
        self.embed: nn.Module = make_linear(P, D)
        if config.patch_norm:
            self.embed = nn.Sequential(nn.LayerNorm(P), self.embed, nn.LayerNorm(D))
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, D))
        self.positions = nn.Parameter(build_sincos_positions(image.grid, D))  # (1 + N, D)
        self.input_norm = make_norm(config) if config.input_norm else nn.Identity()
        self.transformer = Transformer(config)

    def embed_inputs(self, images: Tensor, visible_indices: Tensor | None = None) -> Tensor:
        """Return the transformer's input. With `visible_indices`, embed only those patches."""
        patches = patchify(images, self.image.patch)  # (B, N, P)
        positions = self.positions[1:]
        if visible_indices is not None:
            patches = gather_tokens(patches, visible_indices)
            positions = positions[visible_indices]
        patch_tokens = self.embed(patches) + positions
        class_token = self.class_token + self.positions[0]
        class_token = class_token.expand(len(images), 1, -1)
        x = torch.cat([class_token, patch_tokens], dim=1)  # (B, 1 + N, D)
        return self.input_norm(x)

    def forward(self, images: Tensor, visible_indices: Tensor | None = None) -> Tensor:
        x = self.embed_inputs(images, visible_indices)
        return self.transformer(x)

    def get_patch_tokens(self, x: Tensor) -> Tensor:
        """Return the last N tokens, (B, N, D). The class token and any others come first."""
        patch_count = self.image.grid**2
        return x[:, -patch_count:]


class Classifier(nn.Module):
    """A ViT: one prediction for a whole image, which identical tokens would serve just as well."""

    def __init__(self, encoder: ImageEncoder, class_count: int, pool: str = "mean") -> None:
        super().__init__()
        self.encoder = encoder
        self.pool = pool  # "mean" of the patch tokens, or the "class" token
        self.norm = make_norm(encoder.config)
        head = make_linear(encoder.config.width, class_count)
        nn.init.normal_(head.weight, std=2e-5)  # every class starts equally likely
        self.head: nn.Module = head

    def extract_features(self, images: Tensor) -> Tensor:
        x = self.encoder(images)  # (B, 1 + N, D)
        if self.pool == "class":
            return self.norm(x[:, 0])  # (B, D)
        return self.norm(self.encoder.get_patch_tokens(x).mean(dim=1))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.extract_features(images))  # (B, classes)


# --------------------------------------------------------------------------------------------------
# Text

PADDING_SEGMENT = -1  # the segment id that marks a padding token


@dataclass(frozen=True)
class TextConfig:
    """The input of a text model."""

    vocabulary: int  # vocabulary size
    length: int  # maximum sequence length
    segments: int = 0  # number of segment (token type) embeddings; 2 for sentence pairs


def make_embedding(count: int, width: int) -> nn.Embedding:
    weight = 0.02 * torch.randn(count, width)
    return nn.Embedding.from_pretrained(weight, freeze=False)


class TextEncoder(nn.Module):
    """The BERT backbone: token, position and segment embeddings, then the same transformer."""

    def __init__(self, config: Config, text: TextConfig) -> None:
        super().__init__()
        self.config = config
        self.text = text
        self.embed = make_embedding(text.vocabulary, config.width)
        self.positions = nn.Parameter(0.02 * torch.randn(text.length, config.width))
        self.segments = make_embedding(text.segments, config.width) if text.segments else None
        self.input_norm = make_norm(config) if config.input_norm else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        self.transformer = Transformer(config)

    def embed_inputs(self, input_ids: Tensor, segment_ids: Tensor | None = None) -> Tensor:
        """Return the transformer's input, (B, T, D), for (B, T) ids."""
        T = input_ids.shape[1]
        x = self.embed(input_ids) + self.positions[:T]
        if self.segments is not None:
            if segment_ids is None:
                segment_ids = torch.zeros_like(input_ids)
            segment_ids = segment_ids.clamp(0, self.text.segments - 1)
            x = x + self.segments(segment_ids)
        return self.dropout(self.input_norm(x))

    def forward(
        self, input_ids: Tensor, segment_ids: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """`mask` is (B, T), and False at padding."""
        x = self.embed_inputs(input_ids, segment_ids)
        if mask is not None:
            mask = mask[:, None, None]  # (B, 1, 1, T)
        return self.transformer(x, mask)


class TextClassifier(nn.Module):
    """One prediction for a whole text, by mean pooling or, as in BERT, from [CLS]."""

    def __init__(self, encoder: TextEncoder, output_count: int, pool: str) -> None:
        super().__init__()
        width = encoder.config.width
        self.encoder = encoder
        self.pool = pool  # "mean"; "class", BERT's pooler on [CLS]; or "first", [CLS] itself
        self.norm = make_final_norm(encoder.config)
        self.pooler = make_linear(width, width) if pool == "class" else nn.Identity()
        self.dropout = nn.Dropout(encoder.config.dropout)
        head = make_linear(width, output_count)
        nn.init.normal_(head.weight, std=0.02)
        self.head: nn.Module = head

    def extract_features(self, inputs: Tensor) -> Tensor:
        """`inputs` is (B, T, 2): each token's id and segment id."""
        input_ids, segment_ids = inputs.unbind(2)
        mask = segment_ids != PADDING_SEGMENT
        x = self.encoder(input_ids, segment_ids, mask)  # (B, T, D)
        if self.pool == "class":
            return self.pooler(self.norm(x[:, 0])).tanh()  # (B, D)
        if self.pool == "first":
            return self.norm(x[:, 0])
        x = self.norm(x) * mask[:, :, None]
        token_counts = mask.sum(dim=1, keepdim=True).clamp(min=1)
        return x.sum(dim=1) / token_counts

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.extract_features(inputs)
        return self.head(self.dropout(features))  # (B, outputs)


class LanguageModel(nn.Module):
    """One prediction for each target token, so the hidden states must stay distinct."""

    def __init__(
        self,
        encoder: TextEncoder,
        next_sentence: bool = False,  # add BERT's next-sentence prediction head
        bert_head: bool = True,  # BERT has a dense layer and a bias in its head; GPT-2 has neither
        tied: bool = True,  # the output projection is the token embedding
    ) -> None:
        super().__init__()
        width = encoder.config.width
        vocabulary_size = encoder.text.vocabulary
        self.encoder = encoder
        self.norm = make_final_norm(encoder.config)
        self.transform = None
        self.token_bias = None
        if bert_head:
            self.transform = nn.Linear(width, width)
            self.activation = ACTIVATIONS[encoder.config.activation]
            self.transform_norm = make_norm(encoder.config)
            self.token_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.token_weight = None
        if not tied:
            self.token_weight = nn.Parameter(0.02 * torch.randn(vocabulary_size, width))
        self.next_sentence = None
        if next_sentence:
            self.pooler = nn.Linear(width, width)
            self.next_sentence = nn.Linear(width, 2)

    def forward(
        self, input_ids: Tensor, segment_ids: Tensor, target_indices: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the token logits at the (B, K) `target_indices`, and the next-sentence logits."""
        mask = None
        if self.next_sentence is not None:  # only sentence pairs are padded
            mask = segment_ids != PADDING_SEGMENT
        x = self.encoder(input_ids, segment_ids, mask)  # (B, T, D)

        y = self.norm(gather_tokens(x, target_indices))  # (B, K, D): no other logit is needed
        if self.transform is not None:
            y = self.activation(self.transform(y))
            y = self.transform_norm(y)
        weight = self.encoder.embed.weight if self.token_weight is None else self.token_weight
        token_logits = F.linear(y, weight, self.token_bias)  # (B, K, vocabulary)

        if self.next_sentence is None:
            return token_logits, None
        class_token = self.norm(x[:, 0])
        pooled = self.pooler(class_token).tanh()
        return token_logits, self.next_sentence(pooled)  # (B, 2)
