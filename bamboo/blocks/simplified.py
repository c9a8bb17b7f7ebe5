"""The blocks of He and Hofmann, "Simplifying Transformer Blocks" (2024).

In the formulas, N is a LayerNorm and A is the attention matrix. A script may reinitialize every
nn.Linear, so a weight that needs its own initial value is an nn.Parameter.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import MLP, Attention, Config, DropPath, attend, make_linear, make_norm


def make_gain(initial_value: float, count: int = 1) -> nn.Parameter:
    """Return trainable scalars. They are one-dimensional, so they get no weight decay."""
    return nn.Parameter(torch.full((count,), initial_value))


def make_orthogonal(width: int) -> nn.Parameter:
    return nn.Parameter(nn.init.orthogonal_(torch.empty(width, width)))


def expand_to_channels(head_gains: list[Tensor], width: int) -> Tensor:
    """Repeat each of the (H,) `head_gains` over its heads' channels, to (D,)."""
    gains = torch.stack(head_gains)
    return gains.repeat_interleave(width // gains.shape[1], dim=1)


class ParallelBlock(nn.Module):
    """x + Attention(N x) + MLP(N x)"""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.norm = make_norm(config)
        self.attention = Attention(config)
        self.mlp = MLP(config)
        self.drop_path = DropPath(config, layer)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        normalized = self.norm(x)
        attention_output = self.attention(normalized, mask)
        mlp_output = self.mlp(normalized)
        return x + self.drop_path(attention_output) + self.drop_path(mlp_output)


class SkipInitAttention(nn.Module):
    """(alpha I + beta A) x W_V in each head, then W_P. It starts as a rotation of each token."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = make_linear(config.width, config.width)
        self.key = make_linear(config.width, config.width)
        self.value = make_orthogonal(config.width)
        self.projection = make_orthogonal(config.width)
        self.alpha = make_gain(1.0, config.heads)
        self.beta = make_gain(0.0, config.heads)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q = self.query(x)
        k = self.key(x)
        v = x @ self.value
        attended = attend(q, k, v, self.heads, mask)  # A v
        alpha, beta = expand_to_channels([self.alpha, self.beta], width=x.shape[2])
        y = (alpha * v + beta * attended) @ self.projection
        return y.to(x)  # there is no residual connection to keep the hidden state in fp32


class ShapedAttention(nn.Module):
    """(alpha I + beta A - gamma C) x in each head, where C is A for all-zero scores.

    W_Q starts at 0, so A = C and this starts as the identity. There is no W_P, and only the first
    layer has a W_V.
    """

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = nn.Parameter(torch.zeros(config.width, config.width))
        self.query_bias = make_gain(0.0, config.width)
        self.key = make_linear(config.width, config.width)
        self.value = FirstLayerValue(config.width) if layer == 0 else nn.Identity()
        self.alpha = make_gain(1.0, config.heads)
        self.beta = make_gain(1.0, config.heads)
        self.gamma = make_gain(1.0, config.heads)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q = F.linear(x, self.query, self.query_bias)
        k = self.key(x)
        v = self.value(x)
        attended = attend(q, k, v.to(q), self.heads, mask)  # A v
        gains: list[Tensor] = [self.alpha, self.beta, self.gamma]
        alpha, beta, gamma = expand_to_channels(gains, width=x.shape[2])
        return alpha * v + beta * attended - gamma * average_visible_tokens(v, mask)


def average_visible_tokens(v: Tensor, mask: Tensor | None) -> Tensor:
    """Return C v: for each query, the mean of the tokens that `mask` lets it attend to."""
    if mask is None:
        return v.mean(dim=1, keepdim=True)
    uniform_weights = mask / mask.sum(dim=-1, keepdim=True).clamp(min=1)
    means = uniform_weights.to(v) @ v[:, None]  # (B, 1, T or 1, D)
    return means[:, 0]


class FirstLayerValue(nn.Module):
    """x W_V, with W_V = alpha I + beta W, and W starting at 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = make_gain(1.0)
        self.beta = make_gain(1.0)
        self.change = nn.Parameter(torch.zeros(width, width))  # W

    def forward(self, x: Tensor) -> Tensor:
        return self.alpha * x + self.beta * (x @ self.change)


class SASBlock(nn.Module):
    """y = attention_gain Attention(N x), with no residual connection; then y + mlp_gain MLP(N y)"""

    attention_class: type[nn.Module] = ShapedAttention

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.norm1 = make_norm(config)
        self.attention = self.attention_class(config, layer)
        self.attention_gain = make_gain(1.0)
        self.norm2 = make_norm(config)
        self.mlp = MLP(config)
        self.mlp_gain = make_gain(0.1)
        self.drop_path = DropPath(config, layer)  # for the MLP only: attention carries the signal

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        y = self.attention_gain * self.attention(self.norm1(x), mask)
        mlp_output = self.mlp(self.norm2(y))
        return y + self.mlp_gain * self.drop_path(mlp_output)


class ValueSkipInitBlock(SASBlock):
    attention_class = SkipInitAttention


class SASParallelBlock(nn.Module):
    """attention_gain ShapedAttention(N x) + mlp_gain MLP(N x), with no residual connection"""

    has_norm = True

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.norm = make_norm(config) if self.has_norm else nn.Identity()
        self.attention = ShapedAttention(config, layer)
        self.attention_gain = make_gain(1.0)
        self.mlp = MLP(config)
        self.mlp_gain = make_gain(0.1)
        self.drop_path = DropPath(config, layer)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.norm(x)
        attention_output = self.attention_gain * self.attention(x, mask)
        return attention_output + self.mlp_gain * self.drop_path(self.mlp(x))


class SASParallelNoNormBlock(SASParallelBlock):
    has_norm = False
