# SPDX-License-Identifier: MIT
"""Splits two linear layers over the ranks, and compares the result with that of one process.

torchrun --nproc-per-node 2 split_mlp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("berth")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
inputs = torch.randn(8, 256)
expected = model(inputs)

mesh = init_device_mesh("cpu", (dist.get_world_size(),))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
matches = torch.allclose(model(inputs), expected, atol=1e-5)

if dist.get_rank() == 0:
    for name, weight in model.state_dict().items():
        print(f"{name}: {list(weight.to_local().shape)} of {list(weight.shape)}")
    print(f"{dist.get_world_size()} ranks match one process: {matches}")
dist.destroy_process_group()
