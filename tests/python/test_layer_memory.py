"""What layers hold on the device, and what happens when it is full."""

import pytest

import fp8d
from layer_reference import assert_all_identical, every_recipe, operands, run
from reference import normal


def footprint(server, session):
    used, cached = (server.metric("fp8d_memory_bytes", state=s) for s in ("used", "cached"))
    return session.info().memory_bytes, used + cached


def assert_flat(warm, end):
    assert end[0] == warm[0]
    assert end[1] <= warm[1]


@pytest.mark.parametrize("recipe", ["delayed", "tensorwise"])
def test_forward_keeps_one_byte_an_element(session, recipe):
    x, weight, _, dy = operands(1024, 256, 16, "fp32")
    fc = session.linear("fc", weight, recipe=recipe)
    run(fc, x, dy)
    idle = session.info().memory_bytes
    fc.forward(x)
    assert x.size <= session.info().memory_bytes - idle < 1.05 * x.size
    fc.backward(dy)
    assert session.info().memory_bytes == idle


@every_recipe
def test_evaluation_keeps_nothing(session, recipe):
    x, weight, _, _ = operands(64, 32, 16)
    block = session.block(fp8d.RMSNorm(), session.linear("fc", weight, recipe=recipe))
    block.forward(x[:1], record=False)
    idle = session.info().memory_bytes
    block.forward(x, record=False)
    assert (session.info().memory_bytes, session.info().handle_count) == (idle, 0)
    assert session.slots() == {}


@every_recipe
def test_a_warm_step_allocates_nothing(server, session, recipe):
    h, weights = normal((100, 64), "bf16"), [normal((192, 64), "bf16"), normal((64, 96), "bf16")]
    w13, w2 = (session.linear(f"w{i}", w, recipe=recipe) for i, w in enumerate(weights))
    last = fp8d.RMSNorm(normal(64), residual=fp8d.BLOCK_INPUT)
    block = session.block(fp8d.RMSNorm(normal(64)), w13, fp8d.SwiGLU(), w2, last)

    def after(steps):
        for _ in range(steps):
            block.backward(block.forward(h), accumulate=True)
            for fc, weight in zip((w13, w2), weights, strict=True):
                fc.fetch_gradients()
                fc.set_weights(weight)
            session.step()
        return footprint(server, session)

    assert_flat(after(3), after(10))


def test_memory_is_flat_over_1000_weight_updates(server, session):
    x, weight, _, dy = operands(4, 64, 64)
    fc = session.linear("fc", weight)

    def after(rounds):
        for _ in range(rounds):
            fc.set_weights(weight)
            run(fc, x, dy)
        return footprint(server, session)

    assert_flat(after(10), after(1000))


@pytest.mark.parametrize(
    ("flag", "limit"),
    [("max_device_bytes", "96MiB"), ("max_session_bytes", "16MiB"), ("max_session_objects", 4)],
)
def test_handles_that_fill_a_limit(start_server, device, flag, limit):
    x, weight, _, dy = operands(2048, 1024, 16)
    with start_server(device, **{flag: limit}).client.session() as session:
        fc = session.linear("fc", weight, recipe="bf16")
        _, *gradients = run(fc, x, dy)
        kept = []

        def fill():
            for name in map(str, range(40)):
                fc.forward(x, handle=name)
                kept.append(name)

        with pytest.raises(fp8d.ResourceExhaustedError, match=f"--{flag}"):
            fill()
        assert session.info().handle_count == len(kept) > 1
        fc.drop_handles(*kept[1:])
        assert_all_identical(fc.backward(dy, handle=kept[0]), gradients)
