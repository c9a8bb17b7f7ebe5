"""Components of a training step: the Muon update, the attention kernel and the block types."""

from functools import partial

import torch
import torch.nn.functional as F
from support.commands import build_argv
from support.runs import count_parameters

import pretrain_bert
import pretrain_mae
from bamboo.train.update_rules import Muon
from model import ImageConfig, attend, split_heads
from speed.hardware import DEVICE, HAS_BF16
from speed.peers import set_muon_precision
from speed.steps import BERT_VOCABULARY_SIZE
from speed.timing import compare_functions, measure_median_seconds

MUON_SHAPES = [(12, 64), (48, 32), (48, 384)]  # depth and width
ATTENTION_HEADS_BY_SHAPE = {(64, 17, 64): 4, (8, 197, 384): 6, (1, 512, 384): 6}  # of (B, T, D)
BLOCK_NAMES = ["standard", "parallel", "sas", "sas-p"]
BLOCK_SHAPE = (16, 768)  # the depth and width of He and Hofmann's BERT


def compare_muon_updates(depth, width):
    """Print Muon's fraction of a step of the quick MAE, and its speedup over torch's Muon."""
    cfg = pretrain_mae.Settings(depth=depth, width=width)
    image_config = ImageConfig(size=28, patch=7, mean=(0,), std=(1,))
    mae = pretrain_mae.build_mae(cfg, image_config).to(DEVICE)
    images = torch.rand(cfg.batch_size, *image_config.shape, device=DEVICE)
    noise = torch.rand(cfg.batch_size, mae.patch_count, device=DEVICE)
    block_matrices = [
        parameter
        for name, parameter in mae.named_parameters()
        if ".blocks." in name and parameter.ndim == 2
    ]
    bamboo_muon = Muon(block_matrices, lr=1e-5, bf16=HAS_BF16)
    torch_muon = torch.optim.Muon(block_matrices, lr=1e-5)

    def compute_gradients():
        mae.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BF16):
            losses = mae(images, noise)
        losses.mean().backward()

    def step_torch_muon():
        with set_muon_precision(HAS_BF16):
            torch_muon.step()

    functions = {"model": compute_gradients, "Bamboo": bamboo_muon.step, "torch": step_torch_muon}
    seconds = measure_median_seconds(functions, calls_per_round=10 if width < 100 else 1)
    step_seconds = seconds["model"] + seconds["Bamboo"]
    step_fraction = seconds["Bamboo"] / step_seconds
    speedup = seconds["torch"] / seconds["Bamboo"]
    print(
        f"Muon, {depth} x {width}: {step_fraction:.0%} of a step of {step_seconds:.3g} s; "
        f"{speedup:.2f}x torch's",
        flush=True,
    )


def benchmark_muon(cfg, temporary_directory):
    for depth, width in MUON_SHAPES:
        compare_muon_updates(depth, width)


def compare_attention_kernels(shape, heads):
    qkv = torch.randn(3, *shape).bfloat16().requires_grad_()

    def run_unfused():
        q, k, v = qkv
        attend(q, k, v, heads, mask=None).sum().backward()

    def run_fused():
        q, k, v = (split_heads(tensor, heads) for tensor in qkv)
        F.scaled_dot_product_attention(q, k, v).sum().backward()

    functions = {"unfused": run_unfused, "fused": run_fused}
    compare_functions(f"Attention, {shape}", functions, calls_per_round=5)


def benchmark_attention(cfg, temporary_directory):
    """Time forward and backward in bf16 on a CPU, where `attend` avoids the fused kernel."""
    if not HAS_BF16:
        print("Attention: skipped, as this device has no native bf16")
        return
    for shape, heads in ATTENTION_HEADS_BY_SHAPE.items():
        compare_attention_kernels(shape, heads)


def run_bert_step(bert, optimizer, model_inputs):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BF16):
        logits, _ = bert(*model_inputs)
    logits.float().logsumexp(dim=2).mean().backward()  # costs as much as a cross-entropy
    optimizer.step()
    optimizer.zero_grad()


def benchmark_blocks(cfg, temporary_directory):
    """Time a training step of BERT with each block type."""
    depth, width = BLOCK_SHAPE
    input_ids = torch.zeros(8, 128, dtype=torch.long, device=DEVICE)
    segment_ids = torch.zeros_like(input_ids)
    target_indices = torch.arange(32, device=DEVICE).expand(8, -1)
    model_inputs = (input_ids, segment_ids, target_indices)

    step_functions = {}
    parameter_counts = {}
    for block in BLOCK_NAMES:
        argv = build_argv(depth=depth, width=width, length=128, block=block, norm="pre")
        bert = pretrain_bert.build_bert(pretrain_bert.parse_settings(argv), BERT_VOCABULARY_SIZE)
        bert.to(DEVICE)
        optimizer = torch.optim.AdamW(bert.parameters(), lr=1e-6, fused=True)
        step_functions[block] = partial(run_bert_step, bert, optimizer, model_inputs)
        parameter_counts[block] = count_parameters(bert)
    compare_functions(f"\nBERT, {depth} x {width}", step_functions)
    print("parameters:", parameter_counts)
