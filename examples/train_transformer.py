"""Trains a small character-level transformer in FP8, on a text file or on text that it makes."""

from __future__ import annotations

import argparse
import math
import random
import string
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import fp8d
import fp8d.torch

CONTEXT, HEAD_WIDTH = 128, 64
_WORDS, _SUCCESSORS = 32, 12


def make_text(words: int = 400_000) -> str:
    """Made-up words, each followed by one of 12 others at random.

    No model can beat that choice: ln 12 a word, or about 0.4 nats a character.
    """
    rng = random.Random(0)
    lexicon = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7))) for _ in range(_WORDS)
    ]
    successors = {word: rng.sample(lexicon, _SUCCESSORS) for word in lexicon}
    text = [lexicon[0]]
    for _ in range(words):
        text.append(rng.choice(successors[text[-1]]))
    return " ".join(text)


def split(text: str, device: str) -> tuple[Tensor, Tensor]:
    """The text's bytes: nine tenths to train on, and the rest held out."""
    data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).to(device, torch.long)
    cut = len(data) * 9 // 10
    if len(data) - cut <= CONTEXT + 1:
        raise ValueError(f"the text has {len(data)} bytes, but needs {10 * (CONTEXT + 2)}")
    return data[:cut], data[cut:]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.mlp = fp8d.torch.NormMLP(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.mlp(x)
        return y


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int = 2) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.RMSNorm(width, 1e-5), nn.Linear(width, 256, False)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each window's characters from those before them."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x = self.blocks(self.characters(windows[:, :-1]) + self.positions.weight)
            logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def in_blocks(_: nn.Module, name: str) -> bool:
    """The head stays in bf16, as is usual."""
    return name.startswith("blocks.")


def batches(data: Tensor, count: int, size: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(data) - CONTEXT, (count, size), generator=generator)
    windows = data.unfold(0, CONTEXT + 1, 1)
    return (windows[batch] for batch in starts.to(data.device))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), fused=True)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Iterator[Tensor], steps: int
) -> Iterator[Tensor]:
    """Yields each step's loss. Nothing here knows of fp8d."""

    def rate(step: int) -> float:
        return min(1, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for windows in data:
        loss = model(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.detach()


@torch.no_grad()
def evaluate(model: nn.Module, data: Iterator[Tensor]) -> float:
    model.eval()
    return torch.stack([model(windows) for windows in data]).mean().item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051", help="or unix:PATH, which is faster")
    parser.add_argument("--recipe", default="delayed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--width", type=int, default=256, help="a multiple of 64")
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    training, held_out = split(args.text.read_text() if args.text else make_text(), args.device)
    model = Transformer(args.width).to(args.device)
    optimizer = make_optimizer(model)
    with fp8d.connect(args.server) as client, client.session() as session:
        fp8d.torch.convert(model, session, args.recipe, filter=in_blocks)
        fp8d.torch.tie(session, optimizer)

        data = batches(training, args.steps, args.batch, seed=0)
        for step, loss in enumerate(train(model, optimizer, data, args.steps)):
            if step % 50 == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)
        print(f"held out: loss {evaluate(model, batches(held_out, 16, args.batch, seed=0)):.4f}")


if __name__ == "__main__":
    main()
