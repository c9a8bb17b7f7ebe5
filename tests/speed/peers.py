"""The training loop of a peer: a stage's model in transformers or timm, with torch's optimizers.

    python -m speed.peers STAGE VARIANT [the flags of the stage's script]

VARIANT is a JSON object with fields of `Variant`.
"""

import json
import sys
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from support.runs import count_parameters
from torch import nn

from bamboo.train.loader import Loader
from bamboo.train.optimizers import set_lr
from bamboo.train.runtime import eval_mode, select_device
from speed.stages import STAGES, Variant
from train_vit import get_lr

MAX_PARAMETER_COUNT_ERROR = 0.01  # relative to Bamboo's model
EVALUATION_BATCH_SIZE = 128


def set_muon_precision(use_bf16):
    """Return a context in which torch.optim.Muon computes in fp32, unless `use_bf16` is set.

    It always casts to bf16, which would be unfairly slow where bf16 is emulated.
    """
    if use_bf16:
        return nullcontext()
    return mock.patch.object(torch, "bfloat16", torch.float32)


def make_optimizers(model, cfg):
    """Return fused AdamW and, with --optimizer muon, torch's Muon for the blocks' matrices."""
    muon_parameters = []
    decayed_parameters = []
    undecayed_parameters = []
    for name, parameter in model.named_parameters():
        is_in_block = any(part.isdigit() for part in name.split("."))
        if cfg.optimizer == "muon" and parameter.ndim == 2 and is_in_block:
            muon_parameters.append(parameter)
        elif parameter.ndim > 1:
            decayed_parameters.append(parameter)
        else:
            undecayed_parameters.append(parameter)

    adamw_groups = [
        {"params": decayed_parameters, "weight_decay": cfg.weight_decay},
        {"params": undecayed_parameters, "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(adamw_groups, betas=(0.9, cfg.beta2), fused=True)
    if not muon_parameters:
        return [adamw]
    muon = torch.optim.Muon(
        muon_parameters, weight_decay=cfg.weight_decay, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    return [adamw, muon]


def compile_blocks(model):
    """Compile each block separately, as one graph of 48 blocks would take many minutes."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential):
            for block in module:
                block.compile()


def count_bamboo_parameters(stage):
    """Return None if `stage` has no Bamboo model. The model is freed before the peer is built."""
    bamboo_model = stage.build_bamboo_model()
    if bamboo_model is None:
        return None
    return count_parameters(bamboo_model)


class Peer:
    def __init__(self, stage, variant):
        self.stage = stage
        self.variant = variant
        self.cfg = stage.cfg
        self.device = select_device(self.cfg.device)

        expected_count = count_bamboo_parameters(stage)
        torch.manual_seed(self.cfg.seed)
        self.model = stage.build_peer_model(variant).to(self.device).train()
        if expected_count is not None:
            actual_count = count_parameters(self.model)
            message = f"the peer has {actual_count:,} parameters, and Bamboo {expected_count:,}"
            assert abs(actual_count / expected_count - 1) < MAX_PARAMETER_COUNT_ERROR, message
        if variant.compiled:
            compile_blocks(self.model)

    def iterate_training_steps(self):
        """Train, and yield the loss after each step."""
        use_bf16 = self.variant.use_bf16
        optimizers = make_optimizers(self.model, self.cfg)
        for step, batch in enumerate(self.stage.iterate_training_batches(self.device)):
            with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bf16):
                loss, _ = self.stage.compute_loss(self.model, batch, self.variant)
            loss.backward()
            if self.cfg.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.clip, foreach=True)
            for optimizer in optimizers:
                set_lr(optimizer, get_lr(step, self.cfg))
                with set_muon_precision(use_bf16):
                    optimizer.step()
                optimizer.zero_grad()
            yield loss.detach()

    def train(self):
        """Run all steps, and return the elapsed seconds."""
        start_time = time.perf_counter()
        # Keeping every step's loss would fragment the heap.
        (last_loss,) = deque(self.iterate_training_steps(), maxlen=1)
        last_loss.item()  # waits for the GPU
        return time.perf_counter() - start_time

    def compute_validation_loss(self):
        variant = replace(self.variant, sparse_logits=True)  # the same loss, at a lower cost
        loader = Loader(self.device, micro_batch_size=EVALUATION_BATCH_SIZE)
        loss_sum = 0.0
        total_count = 0
        with eval_mode(self.model):
            for batch in loader.iterate_evaluation(self.stage.data.validation):
                loss, count = self.stage.compute_loss(self.model, batch, variant)
                loss_sum += loss * count
                total_count += count
        return float(loss_sum / total_count)


def main():
    """Write the fields of log.jsonl that the benchmark reads, at the same interval as Run."""
    stage_name, variant_json, *argv = sys.argv[1:]
    peer = Peer(STAGES[stage_name](argv), Variant(**json.loads(variant_json)))
    log_interval = min(50, max(1, peer.cfg.steps // 100))
    examples_per_entry = log_interval * peer.cfg.batch_size

    start_time = time.perf_counter()
    with Path(peer.cfg.out, "log.jsonl").open("w", buffering=1) as log_file:
        for step, loss in enumerate(peer.iterate_training_steps(), start=1):
            if step % log_interval != 0:
                continue
            entry = {"loss": loss.item()}  # waits for the GPU
            entry["examples_per_second"] = examples_per_entry / (time.perf_counter() - start_time)
            if peer.device.type == "cuda":
                entry["gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
            start_time = time.perf_counter()
            log_file.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    main()
