"""Programs that use only what release 0.1.0 documents. Each prints its results as JSON.

usage: released_programs.py PROGRAM ADDRESS TOKEN [ARGUMENT]
"""

import copy
import hashlib
import json
import pickle
import sys

import numpy as np

import fp8d

# The tie's checkpoint is saved after this many steps.
SAVED_STEPS = 3


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def casts(client):
    x = np.random.default_rng(0).standard_normal((256, 256), "f")
    with client.session() as session:
        results = [client.quantize(x, granularity=group) for group in ("tensor", "row")]
        for factor in 1, 2, 0.5:
            results.append(session.quantize(factor * x, delayed="x"))
            session.step()
        with client.session(state=session.state_dict()) as imported:
            results.append(imported.quantize(x, delayed="x"))
    return [digest(result.data, result.scale, client.dequantize(result)) for result in results]


def layers(client, interrupt=""):
    """With `interrupt`, it waits for a line of input in the middle of its third step."""
    rng, trace = np.random.default_rng(0), []
    weight = rng.standard_normal((32, 32), "f")
    with client.session() as session:
        layer = session.linear("fc", weight)
        for step in range(5):
            x = rng.standard_normal((8, 32), "f")
            while True:
                try:
                    y = layer.forward(x)
                    dx = layer.backward(y, accumulate=True)[0]
                    if interrupt and step == 2:
                        interrupt = input("waiting\n")
                    dw = layer.fetch_gradients()[0]
                    break
                except fp8d.StepLostError:
                    session.restart_step()
            weight = weight - 1e-3 * dw
            layer.set_weights(weight)
            session.step()
            trace.append(digest(y, dx, dw))
        return [*trace, session.slot("fc/input").history]


def values(client, path):
    """Pickles an object of each public class that is plain data."""
    x = np.float32([[1, -2], [4, 8]])
    with client.session() as session:
        layer = session.linear("fc", x)
        gradients = layer.backward(layer.forward(x))
        made = [
            client.quantize(x, statistics=True),
            client.compute_scales(x),
            gradients,
            layer.weights(),
            layer.info,
            session.slot("fc/input"),
            session.info(),
            session.transport(),
            client.info(),
            fp8d.LayerNorm(residual=fp8d.BLOCK_INPUT),
            fp8d.RMSNorm(),
            fp8d.SwiGLU(),
            fp8d.Tls("ca.pem"),
            fp8d.StepLostError("lost"),
        ]
    with open(path, "wb") as file:
        pickle.dump(made, file)
    return [type(value).__name__ for value in made]


def tied_model(session, **options):
    import torch

    import fp8d.torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), fp8d.torch.NormMLP(16, 16))
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.9)
    fp8d.torch.convert(model, session, filter=lambda *_: True, **options)
    return {
        "model": model,
        "optimizer": optimizer,
        "fp8": fp8d.torch.tie(session or model, optimizer),
    }


def train(parts, steps):
    import torch

    losses = []
    for _ in range(steps):
        x = torch.randn(32, 16, generator=torch.Generator().manual_seed(1))
        loss = (parts["model"](x) - x).square().mean()
        loss.backward()
        parts["optimizer"].step()
        parts["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def training(client, checkpoint):
    import torch

    with client.session() as session:
        parts = tied_model(session)
        losses = train(parts, SAVED_STEPS)
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        return losses + train(parts, 3)


def whole_model(client, path):
    """Saves the plain copy of a converted model, with its classes' names."""
    import torch

    with client.session() as session:
        model = copy.deepcopy(tied_model(session)["model"])
    torch.save(model, path)
    return model(torch.eye(16)).tolist()


if __name__ == "__main__":
    program, address, token, *arguments = sys.argv[1:]
    with fp8d.connect(address, token=token) as connected:
        results = globals()[program](connected, *arguments)
    print(json.dumps({"package": fp8d.__file__, "results": results}))
