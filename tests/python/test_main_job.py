"""The whole job, on the safetensors file in $FP8D_TEST_WEIGHTS or else on seeded weights."""

import os

import pytest

import torchao_reference as ao
from reference import sqnr_db
from torchao_reference import assert_same_bits, randn, torch

MAX_ELEMENTS = 16 << 20
# Each step scales the weights, so that a delayed scale is by turns too large and too small.
GROWTH = [1.0, 1.25, 0.5, 1.0]


@pytest.fixture(scope="module")
def weights():
    path = os.environ.get("FP8D_TEST_WEIGHTS")
    if not path:
        shapes = {"qkv": (768, 256), "out": (256, 256), "up": (1024, 256), "down": (256, 1024)}
        return {name: randn(*shape, std=0.02, seed=len(name)) for name, shape in shapes.items()}
    matrices, room = {}, MAX_ELEMENTS
    with pytest.importorskip("safetensors").safe_open(path, "pt") as file:
        for name in sorted(file.keys()):
            shape = file.get_slice(name).get_shape()
            if len(shape) == 2 and min(shape) > 1 and shape[0] * shape[1] <= room:
                matrices[name] = file.get_tensor(name)
                room -= matrices[name].numel()
    assert matrices, f"{path} has no matrix of up to {MAX_ELEMENTS} elements"
    return matrices


def test_main_job(start_server, device, weights):
    server = start_server(device)
    history = {name: [] for name in weights}
    weight = next(iter(weights.values())).bfloat16()
    bias = randn(len(weight), dtype="bf16", std=0.1)
    with server.client.session() as session:
        fc = session.linear("fc", weight, bias, recipe="tensorwise")
        for step, growth in enumerate(GROWTH):
            batch = {name: w * growth for name, w in weights.items()}
            dynamic, delayed = session.quantize(batch), session.quantize(batch, delayed=True)
            for name, w in batch.items():
                amax = w.abs().max()
                past = torch.stack(history[name] or [amax]).max()
                history[name].append(amax)
                for q, (data, scale) in [
                    (dynamic[name], ao.cast(w)),
                    (delayed[name], ao.cast_with_amax(w, past)),
                ]:
                    assert_same_bits(q.scale, scale, name)
                    assert_same_bits(q.data, data, name)
                assert (delayed[name].clipped > 0) == (step == 1)

            x = randn(64, weight.shape[1], dtype="bf16", seed=step)
            exact = (x.double() @ weight.double().T + bias.double()).numpy()
            ours, theirs = (y.double().numpy() for y in (fc.forward(x), ao.linear(x, weight, bias)))
            assert sqnr_db(exact, ours) == pytest.approx(sqnr_db(exact, theirs), abs=0.5)
            session.step()

        for name, amaxes in history.items():
            assert session.slot(name).history == [amax.item() for amax in amaxes]

    counts = [s for s in server.samples() if s.name == "fp8d_kernel_duration_seconds_count"]
    kernels = {sample.labels["kernel"] for sample in counts if sample.value >= len(GROWTH)}
    assert len(kernels) >= 3, "an amax, a cast and a product, at the least"
    for kernel in kernels:
        assert server.metric("fp8d_kernel_duration_seconds_sum", kernel=kernel, device=device) > 0
