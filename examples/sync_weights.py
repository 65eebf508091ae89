"""Casts a trainer's weights to block FP8 after each step, as an inference engine wants them."""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import fp8d


def block_fp8(model: nn.Module, client: fp8d.Client) -> dict[str, Tensor]:
    """The state_dict, with each linear weight in E4M3 beside a scale for each 128x128 block."""
    state = model.state_dict()
    names = [f"{name}.weight" for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    casts = client.quantize({name: state[name] for name in names}, granularity="128x128")
    for name, cast in casts.items():
        state[name], state[f"{name}_scale_inv"] = cast.data, cast.scale_inv
    return state


def serve(state: dict[str, Tensor], x: Tensor) -> Tensor:
    """Stands in for the engine: the same model, from nothing but what it was sent."""

    def linear(name: str, x: Tensor) -> Tensor:
        payload, scales = state[f"{name}.weight"], state[f"{name}.weight_scale_inv"]
        scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        weight = payload.float() * scales[: payload.shape[0], : payload.shape[1]]
        return nn.functional.linear(x, weight, state[f"{name}.bias"])

    return linear("2", nn.functional.gelu(linear("0", x)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051", help="or unix:PATH, which is faster")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--width", type=int, default=1024)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    width = args.width
    model = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    optimizer = torch.optim.AdamW(model.to(args.device).parameters())
    with fp8d.connect(args.server) as client:
        for step in range(args.steps):
            x = torch.randn(64, width, device=args.device)
            (model(x) - x.sin()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

            state = block_fp8(model, client)
            with torch.no_grad():
                expected = model(x)
                error = (serve(state, x) - expected).norm() / expected.norm()
            megabytes = sum(tensor.nbytes for tensor in state.values()) / 1e6
            print(f"step {step}: sent {megabytes:.2f} MB; the engine's output is {error:.1%} off")


if __name__ == "__main__":
    main()
