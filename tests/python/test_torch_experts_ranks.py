"""Experts under DDP and FSDP2 in two gloo processes, which run this file, and in one NCCL rank."""

import contextlib
import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import fp8d
from experts_testing import batch, experts_rows, gradients, histories, moe, pair, tokens
from fp8d.torch import convert, tie
from test_torch_ranks import from_all_ranks
from torch_testing import assert_near, assert_same, needs_engine, needs_gpu

pytestmark = needs_engine


def check_ddp():
    """Each rank uses an expert of its own, and their inputs have the amaxes 1 and 8."""
    model = nn.parallel.DistributedDataParallel(pair("cpu")[0])
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    scaling, (x, choices, weights) = tie(model, optimizer), batch("cpu", top_k=1)
    for _ in range(2):
        rank = dist.get_rank()
        model(x.sign() * 8**rank, torch.full_like(choices, rank), weights).sum().backward()
        optimizer.step()
    ours, theirs = from_all_ranks(histories(scaling))
    assert ours == theirs
    assert [ours[f"experts.gate_up_proj.{i}/input"] for i in range(2)] == [[1, 1], [8, 8]]
    assert_same(*from_all_ranks(model.module.down_proj.detach()))


def sharded(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    first, second = model.model.layers
    for module in (first, second.mlp.experts, second, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def check_fsdp(device):
    """All ranks take the same batch, so the gradients are those of one process."""
    sizes = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 3}
    plain = moe(device, dtype=torch.bfloat16, **sizes)
    alone = convert(copy.deepcopy(plain))
    expected = [each.float() for each in gradients(alone, tokens(device))]
    for fp8_all_gather in (False, True):
        model = sharded(
            convert(copy.deepcopy(plain).float(), fp8_all_gather=fp8_all_gather), device
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaling = tie(model, optimizer)
        loss, *found = gradients(model, tokens(device))
        assert_near([loss, *(each.full_tensor() for each in found)], expected, 60)
        optimizer.step()
        assert gradients(model, tokens(device))[0] < loss
        assert len(histories(scaling)["model.layers.1.mlp.experts.down_proj.2/weight"]) == 1
        assert [row.recipe for row in experts_rows(model)] == ["delayed"] * 2


def check_sharding_a_frozen_stack(device):
    model = convert(moe(device, dtype=torch.bfloat16).requires_grad_(False), frozen="fp8")
    expected = convert(copy.deepcopy(model))(tokens(device)).logits
    assert_same(sharded(model, device)(tokens(device)).logits, expected)


def check_expert_parallel_weights(device):
    module, mesh = pair(device)[0], init_device_mesh(device, (dist.get_world_size(),))
    module.down_proj = nn.Parameter(distribute_tensor(module.down_proj.detach(), mesh, [Shard(0)]))
    with pytest.raises(fp8d.InvalidArgumentError, match="DTensor"):
        module(*batch(device))


def check_sharding(device):
    check_fsdp(device)
    check_sharding_a_frozen_stack(device)
    check_expert_parallel_weights(device)


def test_two_ranks(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, __file__, rank, f"file://{tmp_path}/store"]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(200) for rank in ranks] == [0, 0]


@needs_gpu
def test_one_rank_on_a_gpu(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), world_size=1, rank=0)
    try:
        check_sharding("cuda")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", sys.argv[2], timedelta(seconds=60), 2, int(sys.argv[1]))
    check_ddp()
    check_sharding("cpu")
    dist.destroy_process_group()
