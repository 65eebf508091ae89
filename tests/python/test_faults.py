"""A training run gives an unbroken run's bits through faults at random moments."""

import itertools
import os
import random
import time

import pytest
import torch
from torch import nn

import fp8d
import fp8d.torch
import raw
from cluster import Training, meanwhile

# Of each kind. The full check is FP8D_FAULTS=200, with --timeout=0.
FAULTS = int(os.environ.get("FP8D_FAULTS", "5"))


def train_through(faults, step):
    """Takes steps while another thread causes each of `faults`, a random time after a step."""
    steps, ended = 0, False

    def cause():
        rng = random.Random(0)
        for fault in faults:
            before = steps
            while steps == before and not ended:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.05))
            fault()

    with meanwhile(cause) as running:
        try:
            while running():
                step()
                steps += 1
        finally:
            ended = True
    step()


@pytest.mark.parametrize("transport", ["network", "shared_memory"])
def test_kills(replica, client, transport):
    server = replica()
    with fp8d.connect(server.unix_address, transport=transport) as own, own.session() as session:
        training = Training(session)
        train_through([server.crash_and_restart] * FAULTS, training.step)
        training.assert_same_as_unbroken(client)


@pytest.mark.parametrize(("width", "chance"), [(96, 0.02), (768, 0.003)], ids=["inline", "chunks"])
def test_cuts(cutter, client, width, chance):
    with fp8d.connect(cutter.address, chunk_bytes=1 << 19) as own, own.session() as session:
        training, rng = Training(session, width), random.Random(0)
        cutter.should_cut = lambda *_: rng.random() < chance
        while cutter.cuts < FAULTS:
            training.step()
        cutter.should_cut = lambda *_: False
        assert training.repeats == 0
        training.assert_same_as_unbroken(client)


@pytest.mark.parametrize("stored", [True, False])
def test_moves_between_two_servers(replica, client, stored):
    servers = replica(stored=stored), replica(stored=stored)

    def move():
        [home] = [server for server in servers if server.address == session.address]
        home.drain_and_restart()
        assert session.id not in home.session_ids()
        # The client must have seen it again, before the other is stopped.
        with home.server.client.session():
            assert raw.eventually(lambda: len(own.sessions()) == 2)

    addresses = ",".join(server.address for server in servers)
    with fp8d.connect(addresses) as own, own.session() as session:
        training = Training(session)
        train_through([move] * FAULTS, training.step)
        assert training.repeats == 0
        training.assert_same_as_unbroken(client)


def test_a_rolling_restart_of_three_servers_under_pytorch(replica, client):
    def start(session):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 128), fp8d.torch.NormMLP(128, 64), nn.Linear(128, 16))
        model[2].requires_grad_(False)
        optimizer = torch.optim.Adam(fp8d.torch.convert(model, session).parameters(), 1e-3)
        fp8d.torch.tie(session, optimizer)
        losses = []

        def step():
            x = torch.randn(32, 64, generator=torch.Generator().manual_seed(len(losses)))
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
            visited.add(session.address)

        return step, losses

    servers, visited = [replica() for _ in range(3)], set()
    restarts = itertools.cycle(server.drain_and_restart for server in servers)
    addresses = ",".join(server.address for server in servers)
    with fp8d.connect(addresses) as own, own.session() as session, client.session() as unbroken:
        step, losses = start(session)
        train_through(itertools.islice(restarts, max(3, FAULTS)), step)
        assert len(visited) > 1
        step, expected = start(unbroken)
        while len(expected) < len(losses):
            step()
        assert losses == expected
        assert session.slots() == unbroken.slots()
