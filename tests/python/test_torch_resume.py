"""A run that is saved and resumed equals an unbroken one, bit for bit."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8d
import fp8d.torch

STEPS, OVERFLOWS, LATE_FREEZE = 9, (2, 5), 4


class Run:
    """It has a frozen layer, one frozen later, one that no update reaches, and skipped steps."""

    def __init__(self, session, device, recipe, fused):
        torch.manual_seed(0)
        layers = [nn.Linear(32, 32) for _ in range(4)]
        self.model = nn.Sequential(*layers, fp8d.torch.NormMLP(32, 48)).to(device)
        self.model[0].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.03, fused=fused)
        self.scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=4)
        fp8d.torch.convert(self.model, session, recipe)
        self.tie = fp8d.torch.tie(session, self.optimizer)
        self.device = device
        self.parts = {"model": self.model, "optimizer": self.optimizer}
        self.parts |= {"scaler": self.scaler, "fp8": self.tie}

    def train(self, steps):
        losses = []
        for step in steps:
            self.model[1].requires_grad_(step < LATE_FREEZE)
            x = torch.randn(16, 32, generator=torch.Generator().manual_seed(step)).to(self.device)
            loss = (self.model(x * (1 + step % 3)) - x).square().mean()
            self.scaler.scale(loss * (torch.inf if step in OVERFLOWS else 1)).backward()
            if step > 0:
                self.model[2].zero_grad()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def save(self, path):
        torch.save({name: part.state_dict() for name, part in self.parts.items()}, path)

    def load(self, path):
        for name, state in torch.load(path, weights_only=True).items():
            self.parts[name].load_state_dict(state)


class DistributedCheckpointRun(Run):
    def _state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return self.parts | {"model": model, "optimizer": optimizer}

    def save(self, path):
        dcp.save(self._state(), checkpoint_id=path)

    def load(self, path):
        state = self._state()
        dcp.load(state, checkpoint_id=path)
        saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("kind", "recipe", "fused", "stop"),
    [
        *((Run, "delayed", fused, stop) for fused in (False, True) for stop in (2, 3, 5, 7)),
        (Run, "blockwise", True, 3),
        (DistributedCheckpointRun, "delayed", False, 3),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(server, device, tmp_path, kind, recipe, fused, stop):
    with server.connect() as client, client.session(2) as first, client.session() as second:
        unbroken = kind(first, device, recipe, fused)
        unbroken.train(range(stop))
        unbroken.save(tmp_path / "checkpoint")
        resumed = kind(second, device, recipe, fused)
        resumed.load(tmp_path / "checkpoint")

        assert resumed.train(range(stop, STEPS)) == unbroken.train(range(stop, STEPS))
        assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))
        assert all(p.isfinite().all() for p in resumed.model.parameters())
        assert second.slots() == first.slots()
        assert second.step_number == first.step_number == STEPS - len(OVERFLOWS)


def test_a_run_can_roll_back(client, device, tmp_path):
    with client.session(label="rolls back") as session:
        run = Run(session, device, "delayed", fused=False)
        run.train(range(2))
        run.save(tmp_path / "checkpoint")
        expected = run.train(range(2, STEPS))
        run.load(tmp_path / "checkpoint")
        assert run.train(range(2, STEPS)) == expected
        assert [s.id for s in client.sessions() if s.label == "rolls back"] == [session.id]


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"format_version": 2}, "format version 2"), ({"session": "{"}, "malformed")],
)
def test_a_foreign_state_is_refused(session, edit, message):
    tie, before = Run(session, "cpu", "delayed", fused=False).tie, session.id
    with pytest.raises(fp8d.InvalidArgumentError, match=message):
        tie.load_state_dict(tie.state_dict() | edit)
    assert session.info().id == before
