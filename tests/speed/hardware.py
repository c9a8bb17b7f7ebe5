"""The device that the benchmark runs on."""

import torch

from bamboo.train.runtime import supports_bf16

IS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if IS_CUDA else "cpu"
HAS_BF16 = supports_bf16(torch.device(DEVICE))  # emulated bf16 is too slow to train in
