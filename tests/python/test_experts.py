"""The service's block of experts."""

import math
import os

import numpy as np
import pytest

import fp8d
import raw
from fake_trainer import FakeTrainer
from fp8d.v1 import layer_pb2
from reference import assert_identical, sqnr_db

EXPERTS, TOKENS, TOP_K, WIDTH, HIDDEN = 5, 200, 2, 144, 48
# No token chooses it.
IDLE = 3
RECIPES = ["delayed", "tensorwise", "blockwise"]
# A gradient has passed through three products, one of them in E5M2.
FP8_DECIBELS = 18

RNG = np.random.default_rng(0)
X, DY = RNG.standard_normal((2, TOKENS, WIDTH), "f")
GATE_UP = RNG.standard_normal((EXPERTS, 2 * HIDDEN, WIDTH), "f") / math.sqrt(WIDTH)
DOWN = RNG.standard_normal((EXPERTS, WIDTH, HIDDEN), "f") / math.sqrt(HIDDEN)
CHOICES = RNG.choice([0, 1, 2, 4], (TOKENS, TOP_K), p=[0.5, 0.3, 0.17, 0.03])
ROUTER = RNG.uniform(0.1, 1, (TOKENS, TOP_K)).astype("f")


def make(session, recipe="delayed", activation="silu", **options):
    gate_up = session.linear("moe.gate_up_proj", GATE_UP, recipe=recipe, **options)
    down = session.linear("moe.down_proj", DOWN, recipe=recipe, **options)
    return session.experts(gate_up, down, activation)


def train(experts, x=X, choices=CHOICES, router=ROUTER, dy=DY):
    return experts.forward(x, choices, router), *experts.backward(dy)


def exact(activation="silu", x=X, choices=CHOICES):
    """The results of `train`, by autograd in float64."""
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    function = {
        "silu": functional.silu,
        "gelu": functional.gelu,
        "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    }[activation]
    leaves = [
        torch.tensor(t, dtype=torch.float64).requires_grad_() for t in (x, ROUTER, GATE_UP, DOWN)
    ]
    x, router, gate_up, down = leaves
    gate, up = torch.einsum("tk,enk->ten", x, gate_up).chunk(2, -1)
    by_expert = torch.einsum("teh,ewh->tew", function(gate) * up, down)
    y = (by_expert[torch.arange(TOKENS)[:, None], torch.tensor(choices)] * router[..., None]).sum(1)
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, leaves, torch.tensor(DY)))]


def assert_close(results, expected):
    decibels = [sqnr_db(*pair) for pair in zip(expected, results, strict=True)]
    assert np.min(decibels) >= FP8_DECIBELS, decibels


def assert_all_identical(results, expected):
    for index, pair in enumerate(zip(results, expected, strict=True)):
        assert_identical(*pair, f"result {index}")


def forward(routed=(), **fields):
    experts = {
        "gate_up": "moe.gate_up_proj",
        "down": "moe.down_proj",
        "router_weights": raw.tensor(ROUTER),
        "choices": CHOICES.tobytes(),
    }
    return {"forward": {"input": raw.tensor(X), "experts": experts | dict(routed), **fields}}


def values(tensor):
    return np.frombuffer(tensor.data, "f").reshape(tensor.shape)


@pytest.mark.parametrize("recipe", RECIPES)
def test_outputs_and_gradients_are_near_those_of_float64(session, recipe):
    experts, expected = make(session, recipe), exact()
    for _ in range(2):
        assert_close(train(experts), expected)
        session.step()
    assert session.info().handle_count == 0


def test_each_activation_is_the_one_that_was_named(session):
    stacks = make(session, "tensorwise")
    outputs = {}
    for activation in "silu", "gelu", "gelu_tanh":
        results = train(session.experts(stacks.gate_up, stacks.down, activation))
        assert_close(results, exact(activation))
        outputs[activation] = results[0]
    assert sqnr_db(outputs["gelu"], outputs["silu"]) < 20
    assert 25 < sqnr_db(outputs["gelu"], outputs["gelu_tanh"]) < math.inf


def test_one_expert_may_have_every_token(session):
    choices = np.full_like(CHOICES, 2)
    assert_close(train(make(session), choices=choices), exact(choices=choices))


def test_an_expert_with_no_tokens_gets_a_zero_dw_and_keeps_its_history(session):
    experts = make(session)
    train(experts, choices=np.where(CHOICES == 4, IDLE, CHOICES))
    session.step()
    before = session.slots()
    *_, grad_gate_up, grad_down = train(experts)
    session.step()
    after = session.slots()
    assert len(after) == 6 * EXPERTS
    assert not grad_gate_up[IDLE].any()
    assert not grad_down[IDLE].any()
    for layer in "gate_up_proj", "down_proj":
        for operand in "input", "weight", "grad_output":
            idle = f"moe.{layer}.{IDLE}/{operand}"
            assert len(after[idle].history) == 1
            assert after[idle] == before[idle]
            assert len(after[f"moe.{layer}.0/{operand}"].history) == 2
    tokens = (CHOICES == 4).any(1)
    assert after["moe.gate_up_proj.4/input"].history == [abs(X[tokens]).max()]
    assert after["moe.down_proj.4/grad_output"].history == [abs(DY[tokens]).max()]
    assert after["moe.down_proj.1/weight"].history == [abs(DOWN[1]).max()] * 2


def test_no_tokens_give_empty_results_and_record_nothing(session):
    y, dx, grad_router, grad_gate_up, grad_down = train(
        make(session), X[:0], CHOICES[:0], ROUTER[:0], DY[:0]
    )
    assert (y.shape, dx.shape, grad_router.shape) == ((0, WIDTH), (0, WIDTH), (0, TOP_K))
    assert_all_identical([grad_gate_up, grad_down], map(np.zeros_like, [GATE_UP, DOWN]))
    assert not session.slots()


@pytest.mark.parametrize("guard", [True, False])
def test_the_guard_casts_again_only_the_expert_whose_scale_does_not_fit(session, guard):
    experts = make(session, guard=guard)
    choices = np.arange(TOKENS).repeat(TOP_K).reshape(TOKENS, TOP_K) % EXPERTS
    louder = choices[:, 0] == 1
    usual = experts.forward(X, choices, ROUTER)
    session.step()
    x = np.where(louder[:, None], 8 * X, X)
    y = experts.forward(x, choices, ROUTER)
    assert_identical(y[~louder], usual[~louder])
    decibels = sqnr_db(exact(x=x, choices=choices)[0][louder], y[louder])
    if guard:
        assert (experts.recasts, experts.clipped) == (2, 0)
        assert decibels >= FP8_DECIBELS
        health = {operand.slot: operand.recasts for operand in session.health()}
        assert health == {"moe.gate_up_proj/input": 1, "moe.down_proj/input": 1}
    else:
        assert experts.recasts == 0 < experts.clipped
        assert decibels < 3
    assert session.open_amaxes["moe.gate_up_proj.1/input"] == abs(x[louder]).max()


@pytest.mark.skipif("FP8D_SANITIZE" in os.environ, reason="a sanitized build has no engine")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_engine_gives_the_same_bits_and_the_same_slots(client, device, recipe):
    torch = pytest.importorskip("torch")
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    import fp8d.torch

    config = MixtralConfig(hidden_size=WIDTH, intermediate_size=HIDDEN, num_local_experts=EXPERTS)
    model = torch.nn.ModuleDict({"moe": MixtralExperts(config)}).to(device)
    model.moe.load_state_dict(
        {"gate_up_proj": torch.tensor(GATE_UP), "down_proj": torch.tensor(DOWN)}
    )
    with client.session(margin=1) as local, client.session(margin=1) as remote:
        fp8d.torch.convert(model, local, recipe, where="local")
        experts = make(remote, recipe)
        # The second step's scales fit, and the guard replaces those of the others.
        for step, gain in enumerate([1, 0.9, 8, 0.01]):
            given = gain * X, (CHOICES + step // 2) % EXPERTS, ROUTER, gain * DY
            x, choices, router, dy = (torch.tensor(t, device=device) for t in given)
            y = model.moe(x.requires_grad_(), choices, router.requires_grad_())
            results = y, *torch.autograd.grad(y, [x, router, *model.parameters()], dy)
            assert_all_identical(train(experts, *given), [t.numpy(force=True) for t in results])
            assert local.step() == remote.step()
        assert local.slots() == remote.slots()


def test_an_evaluation_leaves_the_session_as_it_was(session):
    experts = make(session)
    before = raw.snapshot(session)
    y = experts.forward(X, CHOICES, ROUTER, record=False)
    assert raw.snapshot(session) == before
    assert_identical(y, experts.forward(X, CHOICES, ROUTER))


def test_skipping_gradients_changes_no_other(session):
    experts = make(session, "tensorwise")
    _, *expected = train(experts)
    for options, skipped in [({"grad_input": False}, {0}), ({"grad_weight": False}, {2, 3})]:
        experts.forward(X, CHOICES, ROUTER)
        for index, gradient in enumerate(experts.backward(DY, **options)):
            assert_identical(gradient, None if index in skipped else expected[index])


def test_pytorch_tensors_keep_their_types_shapes_and_device(server, device):
    torch = pytest.importorskip("torch")
    x, dy = (torch.tensor(t, device=device).bfloat16().view(2, -1, WIDTH) for t in (X, DY))
    choices, router = (torch.tensor(t, device=device).view(2, -1, TOP_K) for t in (CHOICES, ROUTER))
    with server.connect() as client, client.session() as session:
        results = train(make(session), x, choices.int(), router.half(), dy)
    assert {t.device for t in results} == {x.device}
    assert [t.dtype for t in results] == [x.dtype, x.dtype, torch.half, torch.float, torch.float]
    assert [t.shape for t in results] == [x.shape, x.shape, router.shape, GATE_UP.shape, DOWN.shape]
    expected = exact()
    assert_close([t.float().cpu().flatten() for t in results], [t.ravel() for t in expected])


def test_tensors_over_the_message_limit_give_the_same_bits(session, shared_server, device):
    with shared_server(device, max_message_bytes="64KiB").client.session() as small:
        experts = make(small)
        assert_all_identical(train(experts), train(make(session)))
        assert_identical(small.layer("moe.down_proj").weights().weight, DOWN)


def test_strided_and_unaligned_tensors_give_the_same_bits(stub, session):
    expected = train(make(session, "tensorwise"))
    buffer = raw.create_buffer(stub, session, 4 << 20)
    y, dx, router, gate_up, down, dy = (raw.at(buffer, (i << 19) + 4) for i in range(6))
    raw.write(stub, session, dy, DY.tobytes())
    x, weights = (raw.tensor(t.T) | {"shape": t.shape, "strides": [1, TOKENS]} for t in (X, ROUTER))
    backward = {
        "handle": "h",
        "grad_output": raw.in_buffer(buffer, DY.shape, dy["offset"]),
        "grad_input_to": dx,
        "grad_router_weights_to": router,
        "grad_weights": [{"to": gate_up}, {"to": down}],
    }
    first = forward({"router_weights": weights}, input=x, keep_as="h", output_to=y)
    raw.run(stub, session, first, {"backward": backward})
    for place, result in zip((y, dx, router, gate_up, down), expected, strict=True):
        assert raw.read(stub, session, place, result.nbytes) == result.tobytes()


@pytest.mark.parametrize("stack", ["gate_up", "down"])
def test_new_weights_take_effect_and_make_passes_stale(session, stack):
    experts = make(session, "tensorwise")
    layer = getattr(experts, stack)
    experts.forward(X, CHOICES, ROUTER)
    held = session.info().memory_bytes
    layer.set_weights(0 * layer.weights().weight)
    assert session.info().memory_bytes == held
    with pytest.raises(fp8d.StaleHandleError, match=f'{stack}_proj" got a new weight'):
        experts.backward(DY)
    assert not experts.forward(X, CHOICES, ROUTER).any()


@pytest.mark.parametrize("number", [-1, EXPERTS, 1 << 32, -(1 << 63)])
def test_a_number_that_is_no_experts_is_refused_by_name(session, number):
    experts, choices = make(session), CHOICES.copy()
    experts.forward(X, CHOICES, ROUTER)
    choices[17, 1] = number
    before = raw.snapshot(session)
    cause = f"token 17 has expert {number} at position 1, but the experts are 0 to 4"
    with pytest.raises(fp8d.InvalidArgumentError, match=cause):
        experts.forward(2 * X, choices, ROUTER)
    assert raw.snapshot(session) == before


def test_the_clients_calls_are_refused_by_name(client, session):
    experts = make(session)
    gate_up, down = experts.gate_up, experts.down
    plain = session.linear("plain", DOWN[0])
    other = session.linear("other", DOWN, guard=False)
    experts.forward(X, CHOICES, ROUTER)
    before = raw.snapshot(session)
    with client.session() as foreign:
        for cause, call in [
            ("and not rowwise", lambda: session.linear("a", DOWN, recipe="rowwise")),
            ("and not bf16", lambda: session.linear("a", DOWN, recipe="bf16")),
            ("multiples of 16", lambda: session.linear("a", DOWN[..., :40])),
            ("1025 experts", lambda: session.linear("a", np.ones((1025, 16, 16), "f"))),
            ("each at least 1", lambda: session.linear("a", DOWN[:0])),
            ("has no bias", lambda: session.linear("a", DOWN, X[0])),
            (r"must be \[5, 144, 48\]", lambda: down.set_weights(DOWN[:4])),
            ("not for a stack", lambda: down.set_weights(DOWN.astype("u1"), scale=1.0)),
            ("it is a stack", lambda: gate_up.forward(X)),
            ("it is a stack", lambda: session.block(gate_up, fp8d.SwiGLU(), down).forward(X)),
            ("accumulates no gradients", down.fetch_gradients),
            (r"down is \[144, 48\]", lambda: session.experts(gate_up, plain)),
            ("down must be a layer", lambda: session.experts(gate_up, DOWN)),
            ("this session", lambda: foreign.experts(gate_up, down)),
            ("unknown activation 'relu'", lambda: session.experts(gate_up, down, "relu")),
            ("same recipe and options", lambda: train(session.experts(gate_up, other))),
            ("must be 144", lambda: train(experts, x=X[:, :16])),
            ("choices: float32", lambda: train(experts, choices=ROUTER)),
            (r"choices is \[2, 200\]", lambda: train(experts, choices=CHOICES.T)),
            (r"the input is fp32 \[9, 144\]", lambda: train(experts, x=X[:9])),
            ("top_k at least 1", lambda: train(experts, X, CHOICES[:, :0], ROUTER[:, :0])),
            (r"the output was fp32 \[200, 144\]", lambda: experts.backward(DY[:9])),
        ]:
            with pytest.raises(fp8d.InvalidArgumentError, match=cause):
                call()
    assert raw.snapshot(session) == before


def test_requests_written_by_hand_are_refused_by_name(stub, session):
    make(session)
    session.linear("plain", GATE_UP[0])
    session.linear("short", DOWN[:4])
    plain = raw.forward("plain", X, keep_as="plain")
    raw.run(stub, session, forward(keep_as="h"), plain)
    accumulate = layer_pb2.WEIGHT_GRADIENT_ACCUMULATE
    before = raw.snapshot(session)
    for cause, operation in [
        ("choices: 1600 bytes given", forward({"choices": CHOICES.astype("i4").tobytes()})),
        ("router_weights: it is missing", forward({"router_weights": None})),
        ('layer "plain": it is not a stack', forward({"gate_up": "plain"})),
        ("down is [4, 144, 48]", forward({"down": "short"})),
        ("activation", forward({"activation": 9})),
        ("last dimension must be 144", forward(input=raw.ones())),
        ("experts exclude", forward(layer="plain")),
        ("experts exclude", forward(block=[{"layer": "plain"}])),
        ("experts exclude", forward(swiglu={})),
        ("experts exclude", forward(sample_health=True)),
        ("1 ids for 2 layers", forward(weight_ids=[1])),
        ("must be [200, 144]", raw.backward("h", DY[:9])),
        ("does not accumulate", raw.backward("h", DY, weight_gradient=accumulate)),
        ("take no through", raw.backward("h", DY, defer_producer=True)),
        ("1 entries", raw.backward("h", DY, grad_weights=[{}])),
        ("must be fp32", raw.backward("h", DY, grad_weights=[{}, {"dtype": raw.E4M3}])),
        ("not a producer alone", raw.backward("plain", DY, through={"handle": "h"})),
        ("only for experts", raw.backward("plain", DY, grad_router_weights_to={"temporary": "t"})),
    ]:
        with raw.refused("INVALID_ARGUMENT", cause):
            raw.run(stub, session, operation)
    with raw.refused("NOT_FOUND", 'layer "absent"'):
        raw.run(stub, session, forward({"down": "absent"}))
    with raw.refused("FAILED_PRECONDITION", "has set its weights"):
        raw.run(stub, session, forward(weight_ids=[1, 2]))
    with raw.refused("ABORTED", "step 7"):
        raw.run(stub, session, forward(), step=7)
    assert raw.snapshot(session) == before


def test_each_limit_is_named(shared_server):
    server = shared_server("cpu", max_slots=25, max_name_bytes=32, max_session_bytes="2MiB")
    with server.client.session() as session:
        experts = make(session)
        experts.forward(X, CHOICES, ROUTER)
        before = raw.snapshot(session)
        crowd = np.zeros((TOKENS, 40), "i8"), np.ones((TOKENS, 40), "f")
        for flag, call in [
            ("max_slots", lambda: experts.backward(DY)),
            ("max_session_bytes", lambda: experts.forward(X, *crowd)),
            ("max_name_bytes", lambda: session.linear("a" * 19, DOWN[:1, :16])),
        ]:
            with pytest.raises(fp8d.ResourceExhaustedError, match=flag):
                call()
        with raw.refused("RESOURCE_EXHAUSTED", "operands of experts in the call", "--max_slots"):
            raw.run(server.stub, session, forward(), forward())
        assert raw.snapshot(session) == before


def test_a_run_that_ends_in_step_can_be_sent_again(stub, session):
    experts = make(session)
    operations = forward(keep_as="h"), raw.backward("h", DY), {"step": {}}
    first = raw.run(stub, session, *operations)
    state = session.state_dict()
    assert raw.run(stub, session, *operations) == first
    assert session.state_dict() == state
    assert_close([values(first.results[1].backward.grad_router_weights)], exact()[2:3])

    update = {"set_weights": {"layer": experts.down.name, "weight": raw.tensor(2 * DOWN)}}
    raw.run(stub, session, forward(), update, {"step": {}}, step=1)
    with raw.refused("ABORTED", "replaced weights that it had used"):
        raw.run(stub, session, forward(), update, {"step": {}}, step=1)


def test_a_cut_response_is_given_again(cutter):
    with fp8d.connect(cutter.address) as client, client.session() as session:
        experts = make(session, "tensorwise")
        _, *expected = train(experts)
        experts.forward(X, CHOICES, ROUTER)
        cutter.cut_next_response()
        assert_all_identical(experts.backward(DY), expected)
        assert cutter.cuts == 1


def test_a_restart_loses_only_the_open_pass(replica, session):
    def first_step(session):
        experts = make(session)
        train(experts, x=2 * X)
        experts.down.set_weights(DOWN / 2)
        session.step()
        return experts

    home = replica()
    with fp8d.connect(home.unix_address) as client, client.session() as held:
        experts = first_step(held)
        experts.forward(X, CHOICES, ROUTER)
        home.crash_and_restart()
        with pytest.raises(fp8d.StepLostError, match="the block of experts"):
            experts.backward(DY)
        held.restart_step()
        assert_all_identical(train(experts), train(first_step(session)))
        assert held.slots() == session.slots()


def test_stacks_of_which_no_copy_was_kept_are_reported_lost(replica):
    home = replica()
    with fp8d.connect(home.unix_address) as client, client.session() as session:
        experts = make(session, keep_weights=False)
        expected = train(experts)
        home.crash_and_restart()
        with pytest.raises(fp8d.LostError, match=r'layer "moe\.\w+" was lost'):
            train(experts)
        session.set_weights({experts.gate_up: [GATE_UP], experts.down: [DOWN]})
        assert_all_identical(train(experts), expected)


def test_the_metrics_count_its_kernels_and_casts(start_server, device):
    server = start_server(device)
    with server.client.session() as session:
        experts = make(session)
        train(experts)
        rows, weights = TOKENS * TOP_K, GATE_UP.size + DOWN.size
        for kernel in "route", "grouped_cast", "grouped_matmul", "combine":
            assert server.metric("fp8d_kernel_duration_seconds_count", kernel=kernel) > 0
        flops = server.metric("fp8d_kernel_flops_total", kernel="grouped_matmul")
        assert flops == 3 * 2 * rows * weights / EXPERTS
        chosen = weights // EXPERTS * len(np.unique(CHOICES))
        assert server.metric("fp8d_input_elements_total") == chosen + rows * (
            2 * WIDTH + 3 * HIDDEN
        )
        assert server.metric("fp8d_calls_total", method="Backward") == 1
        session.step()
        x = 8 * X
        x[0, 0] = np.nan
        experts.forward(x, CHOICES, ROUTER)
        assert server.metric("fp8d_recasts_total") == experts.recasts > 0
        assert server.metric("fp8d_nonfinite_elements_total") == experts.nonfinite > 0


def test_the_slots_of_deepseek_v3_fit_the_default_limits(replica):
    slots = [
        f"model.layers.{layer}.mlp.experts.{stack}_proj.{expert}/{operand}"
        for layer in range(58)
        for stack in ("gate_up", "down")
        for expert in range(256)
        for operand in ("input", "weight", "grad_output")
    ]
    home = replica()
    with fp8d.connect(home.unix_address) as client, client.session() as session:
        trainer = session._follow(FakeTrainer)
        for slot in slots:
            trainer.record(slot, 2.0)
        session.step()
        assert session.info().step == 1
        home.crash_and_restart()
        with client.attach(session.id) as other:
            state = other.state_dict()
        assert state["slots"].keys() == set(slots)
        assert all(slot["history"] == [2.0] for slot in state["slots"].values())
        with client.session(state=state) as resumed:
            assert resumed.info().slot_count == len(slots) == 89088
