"""Experts are converted only if the kernels compute what they do, and stay right after a change."""

import copy
import importlib
import inspect
import re
import types
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize, prune
from transformers.integrations import moe as interface

import fp8d
from experts_testing import (
    COUNT,
    HIDDEN,
    NEAR,
    WIDTH,
    batch,
    experts,
    experts_rows,
    gradients,
    histories,
    moe,
    pair,
    randomized,
    results,
    tied,
    tokens,
)
from fp8d.torch import Experts, convert, report, revert
from torch_testing import assert_near, assert_same, needs_engine

pytestmark = needs_engine

STAY_WIDE = {
    "DeepseekV4Experts": "gate of its own",
    "Glm5NextTextExperts": "gate of its own",
    "GptOssExperts": "biases",
    "HYV4Experts": "gate of its own",
    "MiniMaxM3VLExperts": "gate of its own",
    "NemotronHExperts": "no gate",
    "OpenAIPrivacyFilterExperts": "biases",
}


class AnyConfig:
    """It answers for the config of every family."""

    _experts_implementation, moe_latent_size = "eager", None
    swiglu_limit, swiglu_alpha = 7.0, 1.702

    def __getattr__(self, name):
        for pattern, value in (("act", "silu"), ("intermediate", HIDDEN), ("experts", COUNT)):
            if pattern in name and not name.startswith("__"):
                return value
        if name == "hidden_size":
            return WIDTH
        raise AttributeError(name)


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"\n@use_experts_implementation.*\nclass (\w+)", path.read_text()):
            home = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            yield getattr(home, name)


def test_every_family_is_converted_or_says_why_not(device):
    causes, converted = {}, 0
    for kind in experts_classes():
        sizes = [HIDDEN] * (len(inspect.signature(kind.__init__).parameters) - 2)
        plain = randomized(kind(AnyConfig(), *sizes), device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            module = convert(copy.deepcopy(plain))
        if isinstance(module, Experts):
            assert_near(results(module, *batch(device)), results(plain, *batch(device)), NEAR)
            assert report(module)[0].recipe == "delayed"
            converted += 1
        else:
            [warning], causes[kind.__name__] = caught, report(module)[0].reason
            assert causes[kind.__name__] in str(warning.message)
    assert causes.keys() == STAY_WIDE.keys()
    assert all(STAY_WIDE[name] in cause for name, cause in causes.items())
    assert converted >= 40


@interface.use_experts_implementation
class Own(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.__dict__.update(experts("cpu").__dict__)

    def forward(self, x, choices, weights):
        return x


def with_flag(**flags):
    module = experts("cpu")
    vars(module).update(flags)
    return module


REFUSED = {
    "multiple of 16": lambda: experts("cpu", hidden=40),
    "1 to 1024": lambda: experts("cpu", count=1025, width=16, hidden=16),
    "SiLU or GELU": lambda: experts("cpu", hidden_act="relu"),
    "torch.float64": lambda: experts("cpu", torch.float64),
    "transposed": lambda: with_flag(is_transposed=True),
    "interleaved": lambda: with_flag(is_concatenated=False),
    "forward has been replaced": lambda: with_flag(forward=lambda *_: None),
    "not code of transformers": lambda: Own(AnyConfig()),
    "convert comes first": lambda: parametrize.register_parametrization(
        experts("cpu"), "down_proj", nn.Tanh()
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_variant_stays_wide_with_one_warning(cause):
    model = nn.ModuleDict({name: REFUSED[cause]() for name in "abc"})
    with pytest.warns(UserWarning, match=f'"a" and 2 more, since .*{cause}') as caught:
        convert(model)
    assert len(caught) == 1
    assert [(row.recipe, cause in row.reason) for row in report(model)] == [(None, True)] * 3
    with pytest.raises(fp8d.InvalidArgumentError, match=f'name "b", but .*{cause}'):
        convert(model, recipe={"b": "delayed"})


def test_a_forward_of_the_library_is_proven(monkeypatch):
    monkeypatch.setattr(
        nn.functional, "one_hot", lambda x, num_classes: torch.eye(num_classes)[0 * x]
    )
    with pytest.warns(UserWarning, match="not known to compute"):
        assert not isinstance(convert(experts("cpu")), Experts)


@pytest.mark.parametrize(
    ("options", "cause"), [({"recipe": "rowwise"}, "not rowwise"), ({"where": "server"}, "server")]
)
def test_options_that_experts_lack(session, options, cause):
    model = moe("cpu")
    with pytest.warns(UserWarning, match=f"layers.0.mlp.experts.*layers.1.mlp.*{cause}") as caught:
        convert(model, session, **options)
    assert len(caught) == 1
    assert [cause in row.reason for row in experts_rows(model)] == [True, True]
    assert sum(bool(row.recipe) for row in report(model)) == 8
    convert(model, session)
    assert [(row.where, row.reason) for row in experts_rows(model)] == [("local", "")] * 2


def test_a_device_without_grouped_products(monkeypatch):
    from fp8d.torch._experts import binding

    module, plain = pair("cpu", hidden=80)
    binding._cached_engine_fault.cache_clear()
    monkeypatch.setattr(
        "fp8d_engine.check_experts", mock.Mock(side_effect=RuntimeError("no Hopper"))
    )
    try:
        with pytest.warns(UserWarning, match="no Hopper"):
            assert not isinstance(convert(copy.deepcopy(plain)), Experts)
        with pytest.warns(RuntimeWarning, match="no Hopper"):
            assert_same(module(*batch("cpu")), plain(*batch("cpu")))
    finally:
        binding._cached_engine_fault.cache_clear()


def test_a_filter_gets_the_module_and_its_name():
    model, seen = moe("cpu"), {}
    convert(model, filter=lambda module, name: seen.setdefault(name, module) and ".1." in name)
    assert seen["model.layers.0.mlp.experts"] is model.model.layers[0].mlp.experts
    assert {row.name: row.recipe for row in experts_rows(model)} == {
        "model.layers.0.mlp.experts": None,
        "model.layers.1.mlp.experts": "delayed",
    }


def shrink(module):
    module.num_experts = 3
    for p in module.parameters():
        p.data = p.data[:3]


def narrow(module):
    module.gate_up_proj.data = module.gate_up_proj.data[:, :64]
    module.down_proj.data = module.down_proj.data[..., :32]


STILL_FP8 = {
    "activation": lambda m: setattr(m, "act_fn", nn.GELU()),
    "data": lambda m: m.down_proj.data[1].mul_(-3),
    "new parameter": lambda m: setattr(m, "down_proj", nn.Parameter(-m.down_proj.detach())),
    "hook": lambda m: m.register_forward_hook(lambda _, __, y: -y),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:])),
    "parametrization": lambda m: parametrize.register_parametrization(m, "down_proj", nn.ReLU()),
    "pruning": lambda m: prune.l1_unstructured(m, "gate_up_proj", 0.7),
    "narrowing": narrow,
    "implementation": lambda m: setattr(m.config, "_experts_implementation", "batched_mm"),
    "to": lambda m: m.half().float(),
}
NOW_WIDE = {
    "SiLU or GELU": lambda m: setattr(m, "act_fn", nn.Tanh()),
    "activation has a hook": lambda m: m.act_fn.register_forward_hook(lambda _, __, y: -y),
    "gate of its own": lambda m: setattr(m, "_apply_gate", types.MethodType(lambda *_: 0, m)),
    "has 3 experts": shrink,
}


@pytest.mark.parametrize("change", STILL_FP8)
def test_changes_that_still_run_in_fp8(device, change):
    both, inputs = pair(device), batch(device)
    results(both[0], *inputs)
    for module in both:
        STILL_FP8[change](module)
    found, expected = (results(module, *inputs) for module in both)
    assert_near(found, expected, NEAR)
    assert not torch.equal(found[0], expected[0])
    assert report(both[0])[0].recipe == "delayed"


@pytest.mark.parametrize("cause", NOW_WIDE)
def test_changes_that_run_wide_and_say_so(device, cause):
    (module, plain), inputs = pair(device), batch(device, count=3)
    results(module, *inputs)
    for each in (module, plain):
        NOW_WIDE[cause](each)
    with pytest.warns(RuntimeWarning, match=cause):
        assert_same(results(module, *inputs), results(plain, *inputs))
    [row] = report(module)
    assert (row.recipe, cause in row.reason) == (None, True)


@pytest.mark.parametrize("name", ["eager", "grouped_mm", "mine"])
def test_a_patched_forward_is_called(monkeypatch, name):
    module, plain = pair("cpu")
    module.config._experts_implementation = name
    if name == "eager":
        monkeypatch.setattr(type(plain), "forward", lambda _, x, *__: 2 * x)
    else:
        local = interface.ALL_EXPERTS_FUNCTIONS._local_mapping
        monkeypatch.setitem(local, name, lambda _, x, *__: 2 * x)
    with pytest.warns(RuntimeWarning, match="full precision"):
        assert_same(module(*batch("cpu")), 2 * batch("cpu")[0])
    monkeypatch.undo()
    module.config._experts_implementation = "eager"
    assert report(module)[0].recipe == "delayed"


def test_a_module_of_another_size_gets_slots_of_its_own(session):
    module = convert(experts("cpu"), session)
    results(module, *batch("cpu"))
    shrink(revert(module))
    plain = copy.deepcopy(module)
    tie, inputs = tied(convert(module, session)), batch("cpu", count=3)
    assert_near(results(module, *inputs), results(plain, *inputs), NEAR)
    tie.step()
    assert sum(slot.startswith("experts#2.") for slot in histories(tie)) == 6 * 3


@pytest.mark.parametrize("converts_first", [True, False])
def test_offloading(device, converts_first):
    expected = convert(experts(device))(*batch(device))
    module = convert(experts("cpu")) if converts_first else experts("cpu")
    accelerate.cpu_offload(module, torch.device(device))
    module = module if converts_first else convert(module)
    assert_same(module(*batch(device)), expected)
    assert module.down_proj.is_meta


def with_lora(model):
    torch.manual_seed(1)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": [], "target_parameters": stacks, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


@pytest.mark.parametrize("frozen", ["keep", "fp8"])
@pytest.mark.parametrize("converts_first", [True, False])
def test_lora_on_the_stacks(device, converts_first, frozen):
    plain = moe(device, num_experts_per_tok=4)
    model = copy.deepcopy(plain)
    if converts_first:
        model = with_lora(convert(model, frozen=frozen))
    else:
        model = convert(with_lora(model), frozen=frozen)
    expected = gradients(with_lora(plain), tokens(device))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0)
    for _ in range(2):
        assert_near(gradients(model, tokens(device)), expected, 12)
        optimizer.step()
    rows = experts_rows(model)
    assert [(row.recipe, row.frozen) for row in rows if row.worst] == [("delayed", False)] * 2


def test_lora_on_frozen_stacks_runs_wide(device):
    model = convert(moe(device).requires_grad_(False), frozen="fp8", filter=lambda _, n: "exp" in n)
    expected = gradients(with_lora(copy.deepcopy(model)), tokens(device))
    with pytest.warns(RuntimeWarning, match="adds to a frozen FP8 weight"):
        assert_near(gradients(with_lora(model), tokens(device)), expected, 80)
    rows = [row for row in report(model) if row.frozen]
    assert [(row.recipe, row.reason[:19]) for row in rows] == [(None, "it adds to a frozen")] * 2


def test_stacks_with_an_adapter_say_that_they_are_not_frozen(device):
    model = convert(with_lora(moe(device)), frozen="fp8")
    with pytest.warns(RuntimeWarning, match="save no memory"):
        model(tokens(device))
    reasons = [row.reason for row in experts_rows(model) if row.recipe]
    assert reasons == ["not frozen: it has an adapter"] * 2
