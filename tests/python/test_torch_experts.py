"""A converted module of experts: its results, its scales, and the calls that it takes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import fp8d
from experts_testing import (
    COUNT,
    NEAR,
    RECIPES,
    WIDTH,
    batch,
    experts,
    histories,
    pair,
    results,
    tied,
)
from fp8d.torch import convert, disabled, report, revert
from torch_testing import assert_near, assert_same, needs_engine

pytestmark = needs_engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_output_and_every_gradient_are_autograds(device, recipe, dtype):
    module, plain = pair(device, dtype, recipe)
    inputs = batch(device, dtype, tokens=333, top_k=3)
    found, expected = results(module, *inputs), results(plain, *inputs)
    assert_near(found, expected, NEAR)
    assert not torch.equal(found[0], expected[0])
    assert isinstance(module, fp8d.torch.Experts)
    assert isinstance(module, type(plain))


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_new", "swish"])
def test_other_activations(device, activation):
    module, plain = pair(device, hidden_act=activation)
    assert_near(results(module, *batch(device)), results(plain, *batch(device)), NEAR)
    assert report(module)[0].recipe == "delayed"


def rounded(x):
    """To bf16, but not its gradient."""
    return x + (x.bfloat16().float() - x).detach()


class Loop(nn.Module):
    """The same experts as converted linear layers, which round where the block does."""

    def __init__(self, plain, recipe):
        super().__init__()
        self.stacks = nn.ModuleList()
        for stack in plain.parameters():
            self.stacks.append(nn.ModuleList(nn.Linear(1, 1, False) for _ in stack))
            for layer, weight in zip(self.stacks[-1], stack, strict=True):
                layer.weight = nn.Parameter(weight.detach().clone())
        convert(self, recipe=recipe, filter=lambda *_: True)

    def forward(self, x, choices, weights):
        y = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(*self.stacks, strict=True)):
            rows, places = torch.where(choices == expert)
            gate, up = rounded(gate_up(x[rows])).chunk(2, -1)
            hidden = functional.silu(gate) * up * weights[rows, places, None]
            hidden.register_hook(rounded)
            y = y.index_add(0, rows, rounded(down(hidden)))
        return y


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_is_a_loop_over_converted_layers(device, recipe):
    module, plain = pair(device, recipe=recipe)
    loop, inputs = Loop(plain, recipe), batch(device, tokens=400)
    ties = tied(module), tied(loop)
    for _ in range(2):
        expected = results(loop, *inputs)
        expected[3:] = torch.stack(expected[3 : 3 + COUNT]), torch.stack(expected[3 + COUNT :])
        assert_near(results(module, *inputs), expected, 36)
        for tie in ties:
            tie.step()
    ours, theirs = map(histories, ties)
    assert len(ours) == len(theirs) == (6 * COUNT if recipe == "delayed" else 0)
    for slot, history in ours.items():
        name = slot.replace("experts.gate_up_proj", "stacks.0").replace(
            "experts.down_proj", "stacks.1"
        )
        assert history == pytest.approx(theirs[name], rel=0.05)


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_idle_expert_gets_a_zero_gradient_and_keeps_its_history(device, recipe):
    module, plain = pair(device, recipe=recipe)
    tie, (x, choices, weights) = tied(module), batch(device)
    results(module, x, choices, weights)
    tie.step()
    before = histories(tie)
    choices = choices.masked_fill(choices == 3, 0)
    found = results(module, x, choices, weights)
    tie.step()
    assert_near(found, results(plain, x, choices, weights), NEAR)
    assert [bool(stack[3].any()) for stack in found[3:]] == [False, False]
    for slot, history in histories(tie).items():
        if ".3/" not in slot:
            assert len(history) == 2
        else:
            assert history == before[slot]


def test_every_module_records_wherever_its_scales_lie_in_the_table(device):
    modules = nn.ModuleList()
    for _ in range(4):
        modules.extend([experts(device), nn.Linear(WIDTH, WIDTH, device=device)])
    tie = tied(convert(modules))
    for module in modules[::2]:
        results(module, *batch(device))
    tie.step()
    assert [len(history) for history in histories(tie).values()] == [1] * (4 * 6 * COUNT)


@pytest.mark.parametrize("tokens", [1, 127, 128, 257])
def test_one_expert_with_every_token(device, tokens):
    module, plain = pair(device)
    x, choices, weights = batch(device, tokens=tokens, top_k=1)
    inputs = x, torch.full_like(choices, COUNT - 1), weights
    found, expected = results(module, *inputs), results(plain, *inputs)
    if tokens == 1:  # Its one weight's gradient is a sum that may cancel.
        del found[2], expected[2]
    assert_near(found, expected, NEAR)


def test_an_expert_on_another_rank_adds_nothing(device):
    module, plain = pair(device)
    x, choices, weights = batch(device)
    away = (choices == 1) | (torch.arange(len(x), device=device) == 0)[:, None]
    found = results(module, x, choices.masked_fill(away, COUNT), weights)
    expected = results(plain, x, choices, weights, lambda x, c, w: plain(x, c, w * ~away))
    assert_near(found, expected, NEAR)
    assert not found[0][0].any()
    assert not found[2][away].any()


@pytest.mark.parametrize("number", [-1, COUNT + 1, 1 << 32, -(1 << 63)])
def test_a_bad_number_makes_its_token_nan(device, number):
    module, _ = pair(device)
    x, choices, weights = batch(device)
    choices[9, 1] = number
    y, grad_input, *_ = results(module, x, choices, weights)
    for rows in (y, grad_input):
        assert rows[9].isnan().all()
        assert rows.isnan().sum() == WIDTH


@pytest.mark.parametrize("recipe", RECIPES)
def test_results_repeat_bit_for_bit(device, recipe):
    inputs = batch(device, tokens=500, top_k=4)
    first, second = (results(pair(device, recipe=recipe)[0], *inputs) for _ in range(2))
    assert_same(first, second)


@pytest.mark.parametrize("guard", [True, False])
def test_the_guard_acts_on_each_expert(device, guard):
    plain = experts(device)
    module = convert(copy.deepcopy(plain), guard=guard)
    tie, (x, choices, weights) = tied(module), batch(device, top_k=1)
    results(module, x, choices, weights)
    tie.step()
    calm, before = module(x, choices, weights), report(module)[0]
    grown = x * torch.where(choices == 2, 50, 1)
    y, row = module(grown, choices, weights), report(module)[0]
    others = choices[:, 0] != 2
    assert_same(y[others], calm[others])
    assert (row.recasts - before.recasts, row.clipped > 0) == ((2, False) if guard else (0, True))
    if guard:
        assert_near([y], [plain(grown, choices, weights)], NEAR)


@pytest.mark.parametrize("wanted", range(4))
def test_any_one_gradient_alone(device, wanted):
    module, _ = pair(device, recipe="tensorwise")
    x, choices, weights = batch(device)
    y, *every = results(module, x, choices, weights)
    leaves = [x, weights, *module.parameters()]
    for i, leaf in enumerate(leaves):
        leaf.requires_grad_(i == wanted)
    again = module(x, choices, weights)
    again.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(7)).to(y))
    assert_same([again, leaves[wanted].grad], [y, every[wanted]])


def test_any_strides_and_types(device):
    module, _ = pair(device, torch.bfloat16, "tensorwise")
    x, choices, weights = batch(device, torch.bfloat16)
    expected = results(module, x, choices, weights)
    module.down_proj.data = module.down_proj.mT.contiguous().mT
    by_column = [each.t().contiguous().t() for each in (x, choices.int(), weights)]
    assert_same(results(module, *by_column), expected)
    assert_same(module(x, choices, weights.float()), expected[0])
    for rows in (slice(None), slice(3, 4)):
        sliced = x[rows], choices[rows, 1:], weights[rows, 1:]
        packed = [each.flatten().clone().view(each.shape) for each in sliced]
        assert_same(results(module, *sliced), results(module, *packed))


def test_an_empty_batch(device):
    module, _ = pair(device)
    y, *gradients = results(module, *batch(device, tokens=0))
    assert y.shape == (0, WIDTH)
    assert_same(gradients[2:], [torch.zeros_like(p) for p in module.parameters()])


def test_only_a_pass_that_trains_records(device):
    module, _ = pair(device)
    tie, inputs = tied(module), batch(device)
    with torch.no_grad():
        first = module(*inputs)
    with torch.inference_mode():
        assert_same(module(*inputs), first)
    assert_same(module.eval()(*inputs), first)
    tie.step()
    assert not histories(tie)
    results(module, *inputs)
    tie.step()
    assert len(histories(tie)) == 6 * COUNT


def test_a_graph_can_be_retained(device):
    module, _ = pair(device)
    loss = module(*batch(device)).square().sum()
    stacks = list(module.parameters())
    assert_same(*(torch.autograd.grad(loss, stacks, retain_graph=True) for _ in range(2)))
    with pytest.raises(fp8d.InvalidArgumentError, match="create_graph"):
        torch.autograd.grad(loss, stacks, create_graph=True)


def test_disabled_deepcopy_and_revert_are_plain(device):
    module, plain = pair(device)
    expected = results(plain, *batch(device))
    with disabled(module):
        assert_same(results(module, *batch(device)), expected)
        assert "disabled" in report(module)[0].reason
    for again in (copy.deepcopy(module), revert(module)):
        assert type(again) is type(plain)
        assert vars(again).keys() == vars(plain).keys()
        assert_same(results(again, *batch(device)), expected)


BAD_CALLS = {
    "integers": lambda x, choices, weights: (x, choices.float(), weights),
    r"weights \[70, 1\]": lambda x, choices, weights: (x, choices, weights[:, :1]),
    r"input is \[69, 96\]": lambda x, choices, weights: (x[1:], choices, weights),
    "80 wide": lambda x, choices, weights: (x[:, :80], choices, weights),
    "float64": lambda x, choices, weights: (x.double(), choices, weights),
    "one or more": lambda x, choices, weights: (x, choices[:, :0], weights[:, :0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_by_name(device, message):
    with pytest.raises(fp8d.InvalidArgumentError, match=f'experts "experts".*{message}'):
        pair(device)[0](*BAD_CALLS[message](*batch(device)))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_it_compiles_once_for_any_number_of_tokens(device, recipe):
    module, _ = pair(device, recipe=recipe)
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (70, 3, 128, 129, 700):
            inputs = batch(device, tokens=tokens)
            assert_same(results(module, *inputs, compiled), results(module, *inputs))


def test_equal_modules_share_a_compilation_until_one_changes(device):
    modules, inputs = [pair(device)[0] for _ in range(2)], batch(device)
    torch.compiler.reset()
    call = torch.compile(lambda m, *inputs: m(*inputs), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        assert_same([call(m, *inputs) for m in modules], [m(*inputs) for m in modules])
    module = modules[0]
    module.act_fn, module.config._experts_implementation = nn.GELU(), "batched_mm"
    with torch.no_grad():
        with pytest.warns(RuntimeWarning, match="outside torch.compile"):
            assert_near([call(module, *inputs)], [copy.deepcopy(module)(*inputs)], 100)
        expected = module(*inputs)
        assert_same(call(module, *inputs), expected)


@pytest.mark.parametrize(("count", "top_k"), [(1, 1), (5, 2), (128, 8), (300, 1), (1024, 3)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_compiled_pass_has_enough_memory_and_little_more(recipe, count, top_k):
    from fp8d.torch._local import traced
    from fp8d.torch._local.signature import signature_of

    module = convert(experts("cpu", count=count, width=144, hidden=16), recipe=recipe)
    x, choices, weights = batch("cpu", top_k=top_k, count=count, width=144)
    operands = [
        choices.view(torch.uint8),
        weights,
        module.gate_up_proj,
        None,
        module.down_proj,
        None,
    ]
    parts = module._binding.local.parts
    signature = signature_of(parts, x.requires_grad_(), operands, x.dtype, True, True).to_json()
    for tokens in (1, 127, 128, 129, 300, 1025, 5000, 65536):
        plan = traced._real_plan(signature, (tokens, 144), x.device, 0)
        phases = range(len(plan.forward) + len(plan.backward))
        made = [new for i in phases for new in traced._traced_outputs(signature, (tokens, 144), i)]
        own = [new for new in made if new.number >= len(plan.layout.shapes)]
        sizes = torch.tensor([(*new.shape, plan.native.buffer_bytes[new.number]) for new in own])
        assert (sizes[:, 0] >= sizes[:, 1]).all()
    rounding = 256 * tokens // 128
    assert (sizes[:, 0] < 1.05 * sizes[:, 1] + 1.05 * rounding).all()
