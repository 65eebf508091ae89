"""Whole mixture-of-experts models, in the ways that a script trains them."""

import copy
import io
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fp8d.torch
from experts_testing import (
    COUNT,
    NEAR,
    batch,
    experts,
    experts_rows,
    gradients,
    histories,
    moe,
    pair,
    results,
    tied,
    tokens,
)
from fp8d.torch import convert, report, suggest_recipes, tie
from torch_testing import assert_near, assert_same, needs_engine, needs_gpu

pytestmark = needs_engine

# Each token goes to every expert, so that rounding cannot change its route.
ALL = {"num_experts_per_tok": 4}
DEEPSEEK = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
DEEPSEEK |= {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
DEEPSEEK |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
FAMILIES = {
    "qwen3_moe": {},
    "mixtral": {},
    "deepseek_v3": DEEPSEEK,
    "hunyuan_v1_moe": {"head_dim": 32, "moe_topk": 4},
}


def train(model, optimizer, seeds):
    for seed in seeds:
        gradients(model, tokens(model.device, seed))
        optimizer.step()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_computes_what_the_plain_one_does(device, family):
    plain = moe(device, family, **ALL | FAMILIES[family])
    model = convert(copy.deepcopy(plain))
    assert_near(gradients(model, tokens(device)), gradients(plain, tokens(device)), 12)
    found = report(model)
    assert [(row.recipe, row.reason) for row in experts_rows(model)] == [("delayed", "")] * 2
    routers = [row.reason for row in found if ".mlp.gate." in f"{row.name}."]
    assert routers == ["it is a router"] * 2 * (family == "hunyuan_v1_moe")  # A linear layer.
    assert found.fp8_share > 0.8
    assert model.state_dict().keys() == plain.state_dict().keys()


def test_router_logits_and_their_loss(device):
    plain = moe(device, router_aux_loss_coef=1.0)
    model, ids = convert(copy.deepcopy(plain)), tokens(device)
    for wanted in (False, False, False, True, True, True, False):
        found, expected = (each(ids, output_router_logits=wanted) for each in (model, plain))
        assert len(found.router_logits or ()) == 2 * wanted
        if wanted:
            assert_near(found.router_logits, expected.router_logits, NEAR)
            assert_near([found.aux_loss], [expected.aux_loss], 30)
            assert torch.autograd.grad(found.aux_loss, model.model.layers[0].mlp.gate.weight)[
                0
            ].any()
    assert not any(row.reason for row in report(model) if row.recipe)


def test_a_replayed_layer_calls_its_mixtures_parts(device):
    model, seen = convert(moe(device)), []
    for _ in range(3):
        gradients(model, tokens(device))
    mlp = model.model.layers[0].mlp
    for part in (mlp.gate, mlp.experts, mlp):
        with part.register_forward_hook(lambda module, *_: seen.append(module)):
            gradients(model, tokens(device))
    assert seen == [mlp.gate, mlp.experts, mlp]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    model = convert(moe(device))
    expected = gradients(model, tokens(device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(3):
        assert_same(gradients(model, tokens(device)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_over_fp32_weights(device, dtype):
    plain = moe(device, **ALL)
    model = convert(copy.deepcopy(plain))
    with torch.autocast(torch.device(device).type, dtype):
        assert_near(gradients(model, tokens(device)), gradients(plain, tokens(device)), 12)


def test_generate(device):
    plain = moe(device, **ALL).eval()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "output_logits": True}
    model = convert(copy.deepcopy(plain))
    found = model.generate(tokens(device), return_dict_in_generate=True, **options)
    expected = plain(found.sequences).logits[:, -5:-1]
    assert_near([torch.stack(found.logits, 1)], [expected], NEAR)


def test_a_resumed_run_has_the_same_bits(device):
    def start():
        model = convert(moe(device))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, tie(model, optimizer)

    unbroken, resumed, saved = start(), start(), io.BytesIO()
    train(*unbroken[:2], range(2))
    torch.save([part.state_dict() for part in unbroken], saved)
    for part, state in zip(resumed, torch.load(io.BytesIO(saved.getvalue())), strict=True):
        part.load_state_dict(state)
    for run in (unbroken, resumed):
        train(*run[:2], range(2, 4))
    assert_same(resumed[0].state_dict(), unbroken[0].state_dict())
    assert histories(resumed[2]) == histories(unbroken[2])
    assert len(histories(resumed[2])["model.layers.0.mlp.experts.gate_up_proj.3/input"]) == 4


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_trainer_resumes_the_experts(family, tmp_path):
    def fit(checkpoint=None):
        model = convert(moe("cpu", family))
        steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **steps)
        data = [{"input_ids": ids, "labels": ids} for i in range(4) for ids in tokens("cpu", i)]
        callbacks = [fp8d.torch.TrainerCallback()]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train(
            checkpoint
        )
        return model

    unbroken = fit()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert_same(loaded.state_dict(), unbroken.state_dict())
    assert_same(fit(str(tmp_path / "checkpoint-2")).state_dict(), unbroken.state_dict())
    unbroken.save_pretrained(tmp_path / "final")
    assert any(".experts.0." in name for name in load_file(tmp_path / "final/model.safetensors"))


def test_save_pretrained(device, tmp_path):
    model = convert(moe(device))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert_same(loaded.state_dict(), model.state_dict())


def test_parts_that_were_converted_apart_keep_their_histories(device):
    model = nn.ModuleList(pair(device)[0] for _ in range(2))
    for module in model:
        results(module, *batch(device))
        tied(module).step()
    joined = tied(model)
    results(model[1], *batch(device))
    joined.step()
    assert [len(histories(joined)[f"{i}.down_proj.4/input"]) for i in range(2)] == [1, 2]


def test_with_a_session_experts_run_here_beside_layers_on_the_server(start_server):
    runs = []
    with start_server("cpu").client.session() as session:  # A GPU's products have other bits.
        for given in (None, session):
            model = convert(moe("cpu"), given, fuse=False)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            runs.append((model, optimizer, tie(model, optimizer)))
            train(model, optimizer, range(3))
        places = {("experts" in row.name, row.where) for row in report(model) if row.recipe}
        assert places == {(True, "local"), (False, "server")}
        assert len(session.slot("model.layers.1.mlp.experts.down_proj.0/input").history) == 3
    train(*runs[0][:2], [3])
    with pytest.warns(RuntimeWarning, match="session is closed"):
        train(*runs[1][:2], [3])
    assert_same(*(run[0].state_dict() for run in runs))
    assert histories(runs[0][2]) == histories(runs[1][2])


def test_the_report_names_the_worst_expert(device):
    module, _ = pair(device)
    module.down_proj.data[3, 0, 0] = 1e6
    x, choices, weights = batch(device)
    x[0, 0], choices[0] = torch.inf, torch.tensor([0, 1])
    results(module, x, choices, weights)
    found = report(module)
    [row] = found
    assert (row.worst, row.fused, found.fp8_share) == ("down_proj.3/weight", True, 1)
    assert row.flushed_share > 0.9
    assert row.nonfinite == sum(each.nonfinite for each in found.operands) > 0
    assert json.loads(json.dumps(found.records()))[0]["expert"] == "down_proj.3"
    assert len(found.operands) == 3


def test_suggestions(device):
    model = nn.ModuleDict({name: experts(device, width=256, hidden=128) for name in "abc"})
    x, choices, weights = batch(device, width=256)
    outlier, outliers = x.clone(), x.clone()
    outlier[0] *= 1e6
    outlier.requires_grad_()
    model.b.requires_grad_(False)  # No recipe would save its dW.
    outliers[:, ::64], model.c.gate_up_proj.data[..., ::64] = 1e7, 0

    def run():
        for module, each in zip(model.values(), (x, outlier, outliers), strict=True):
            module(each, choices, weights).backward(x)

    for _ in range(2):
        with pytest.warns(UserWarning, match=r"no FP8 recipe suits the experts \['c'\]"):
            recipes = suggest_recipes(model, run)
        assert recipes == {"a": "delayed", "b": "blockwise"}
        convert(model, recipe=recipes | {"c": "delayed"})
    assert {row.name: row.recipe for row in report(model)} == recipes | {"c": "delayed"}


def test_a_whole_model_compiles(device):
    model, ids = convert(moe(device, num_hidden_layers=1, **ALL), fuse=False), tokens(device)
    expected = gradients(model, ids)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_near(gradients(model, ids), expected, 30)


def test_a_model_of_a_real_size():
    """48 layers of 128 experts have 36,864 slots."""
    model = nn.ModuleList(experts("cpu", count=128, width=16, hidden=16) for _ in range(48))
    scaling = tied(convert(model))
    inputs = batch("cpu", tokens=128, top_k=8, count=128, width=16)
    results(model[47], *inputs)
    scaling.step()
    scaling.load_state_dict(state := scaling.state_dict())
    assert scaling.state_dict() == state
    assert len(histories(scaling)["47.down_proj.127/weight"]) == 1
    assert len(str(report(model)).splitlines()) == 50


def gpu_training():
    model = convert(experts("cuda", torch.bfloat16))
    optimizer = torch.optim.SGD(model.parameters(), 1e-2, foreach=True)

    def step(*inputs):
        optimizer.zero_grad(set_to_none=False)
        loss = (model(*inputs) - inputs[0]).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, tie(model, optimizer)


@needs_gpu
def test_a_step_never_waits_for_the_gpu():
    model, ids = convert(moe("cuda", dtype=torch.bfloat16)), tokens("cuda")
    optimizer, layer = torch.optim.SGD(model.parameters(), foreach=True), model.model.layers[0].mlp
    x = model.model.embed_tokens(ids).detach()

    def steps():
        for _ in range(3):
            layer(x).square().mean().backward()
            optimizer.step()

    steps()
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    steps()
    assert not busy.query()


@needs_gpu
def test_a_graph_follows_each_batchs_routing():
    (eager, eager_tie), (graphed, graphed_tie) = gpu_training(), gpu_training()
    batches = [
        batch("cuda", torch.bfloat16, seed=seed, count=2 + seed % (COUNT - 1)) for seed in range(6)
    ]
    expected = [eager(*inputs).item() for inputs in batches][1:]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    inputs = [each.clone() for each in batches[0]]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graphed(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        loss = graphed(*inputs)
    losses = []
    for each in batches[1:]:
        torch._foreach_copy_(inputs, each)
        graph.replay()
        losses.append(loss.item())
    assert losses == expected
    assert histories(graphed_tie) == histories(eager_tie)


def test_inductor(device):
    module, inputs = pair(device)[0], batch(device)
    torch.compiler.reset()

    def second_choices(x, choices, weights):
        return module(x[1:], choices[1:, 1:], weights[1:, 1:]) + module(
            x[1:], choices[1:], weights[1:]
        )

    compiled = torch.compile(second_choices, fullgraph=True)
    assert_near(results(module, *inputs, compiled), results(module, *inputs, second_choices), 120)
