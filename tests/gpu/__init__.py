"""Tests that compare a CUDA GPU with the CPU. `make test-gpu` runs them; without a GPU they are skipped."""

import pytest
import torch

GPU = "cuda"
SINGLE_GPU_ARGUMENTS = [f"--trainer.accelerator={GPU}", "--trainer.devices=1"]
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU and --gpu")
