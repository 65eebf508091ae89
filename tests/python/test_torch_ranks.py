"""DDP and FSDP2 in two gloo processes, which run this file as a script, and in one NCCL rank."""

import contextlib
import io
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8d
import fp8d.torch


def spy(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.common = nn.Linear(16, 16)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        return self.experts[dist.get_rank()](self.common(x))


def check_ddp(session):
    """Each rank uses an expert of its own, and their inputs have the amaxes 1 and 8."""
    model = fp8d.torch.convert(Experts(), session)
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    fp8d.torch.tie(session, optimizer)
    for _ in range(3):
        model(torch.full((4, 16), 8.0 ** dist.get_rank())).sum().backward()
        with spy(dist, "all_reduce") as all_reduce:
            optimizer.step()
        assert all_reduce.call_count == 1
    ours, theirs = from_all_ranks(session.slots())
    assert ours == theirs
    assert (ours["common/input"].history, ours["common/input"].scale) == ([8, 8, 8], 56)
    assert [len(slot.history) for slot in ours.values()] == [3] * 9


def sharded_model(session, device, recipe, fp8_all_gather, rows=64, empty=False):
    torch.manual_seed(0)
    layers = [nn.Linear(32, rows, False), nn.Linear(rows, 32, False)]
    model = nn.Sequential(*layers, fp8d.torch.NormMLP(32, 48)).to("meta" if empty else device)
    fp8d.torch.convert(model, session, recipe, fp8_all_gather=fp8_all_gather)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    if empty:
        model.to_empty(device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=True)
    return model, optimizer, fp8d.torch.tie(session, optimizer)


def train_step(model, optimizer, device):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    # Passes are in flight while their weights are freed and gathered again.
    loss = (model(x) + model(-x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def check_gathered_bytes(session, device):
    """63 rows do not divide evenly."""
    model, optimizer, _ = sharded_model(session, device, "delayed", True, rows=63)
    losses = []
    for _ in range(4):
        saved = io.BytesIO()
        torch.save(model.state_dict(), saved)
        assert b"fp8d" not in saved.getvalue()
        whole = {name: value.full_tensor().clone() for name, value in model.state_dict().items()}
        with spy(session, "compute_scales") as scales, spy(session, "set_weights") as uploads:
            losses.append(train_step(model, optimizer, device))
        assert scales.call_count == (2 if len(losses) == 1 else 1)
        sent = [item for call in uploads.call_args_list for item in call.args[0].items()]
        assert sorted(layer.name for layer, _ in sent) == sorted(session.layers())
        for layer, (_, _, scale) in sent:
            expected = session.quantize(whole[f"{layer.name}.weight"])
            found = session.quantize(layer.weights(like=expected.scale).weight, scale=scale)
            assert scale == expected.scale.item()
            assert torch.equal(found.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert losses[-1] < losses[0]


def check_resuming(client, device, fp8_all_gather):
    with client.session() as first, client.session() as second:
        parts = sharded_model(first, device, "delayed", fp8_all_gather)
        train_step(*parts[:2], device)
        saved = io.BytesIO()
        torch.save([part.state_dict() for part in parts], saved)
        saved.seek(0)
        resumed = sharded_model(second, device, "delayed", fp8_all_gather, empty=True)
        for part, state in zip(resumed, torch.load(saved, weights_only=True), strict=True):
            part.load_state_dict(state)
        for _ in range(2):
            assert train_step(*resumed[:2], device) == train_step(*parts[:2], device)
        assert first.layers()["0"].weight_version == 3 + fp8_all_gather


def gathered_size(session, fp8_all_gather):
    model, optimizer, _ = sharded_model(session, "cpu", "tensorwise", fp8_all_gather)
    train_step(model, optimizer, "cpu")
    with spy(dist, "all_reduce") as all_reduce:
        train_step(model, optimizer, "cpu")
    assert all_reduce.call_count == fp8_all_gather
    with spy(dist, "all_gather_into_tensor") as all_gather:
        model[0].unshard()
    [call] = all_gather.call_args_list
    return call.args[0].nbytes


def rank_main(rank, store, address, other_address):
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    with fp8d.connect(address) as client, fp8d.connect(other_address) as other:
        for each in (client, other if rank else client):
            with each.session() as session:
                check_ddp(session)
        with client.session() as own, client.attach(from_all_ranks(own.id)[1]) as attached:
            check_ddp(own if rank else attached)
        with client.session() as session:
            check_gathered_bytes(session, "cpu")
        with client.session() as fp8, client.session() as bf16:
            assert (gathered_size(fp8, True), gathered_size(bf16, False)) == (64 * 32, 2 * 64 * 32)
        for fp8_all_gather in (False, True):
            check_resuming(client, "cpu", fp8_all_gather)
    dist.destroy_process_group()


def test_two_ranks(shared_server, start_server, tmp_path):
    arguments = [f"file://{tmp_path}/store", shared_server("cpu").unix_address]
    arguments.append(start_server().address)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, __file__, rank, *arguments]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(200) for rank in ranks] == [0, 0]


def test_one_rank(server, device, monkeypatch):
    """One GPU has room for only one rank of NCCL."""
    kind = torch.device(device).type
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
    try:
        with server.connect() as client, client.session() as session:
            check_gathered_bytes(session, kind)
    finally:
        dist.destroy_process_group()


def test_fp8_all_gather_needs_sharding(session):
    layer = fp8d.torch.convert(nn.Linear(4, 4), session, fp8_all_gather=True)
    with pytest.raises(fp8d.InvalidArgumentError, match=r'"linear".*fully_shard'):
        layer(torch.ones(4))


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank_main(int(sys.argv[1]), *sys.argv[2:])
