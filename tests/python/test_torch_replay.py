"""A fused transformer layer replays what its forward did, for as long as that would be the same."""

import contextlib
import copy
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.utils import prune
from transformers.models.llama import modeling_llama

from fp8d.torch._equivalence import proofs
from test_torch_fusion import EXACT, FAMILIES, layers_of, pair, results, settle, tokens
from torch_testing import assert_near, assert_same, needs_engine

pytestmark = needs_engine


@contextlib.contextmanager
def replays():
    """It yields a list with an item for each."""
    from fp8d.torch._fusion.tape import Tape

    seen, replay = [], Tape.replay
    with mock.patch.object(Tape, "replay", lambda *args: seen.append(1) or replay(*args)):
        yield seen


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_gives_the_same_bits(device, family, cache):
    model, _ = pair(family, device, torch.bfloat16, "tensorwise", attn_implementation="eager")
    with replays() as seen:
        first, recorded, replayed = (results(model, use_cache=cache) for _ in range(3))
    assert len(seen) == 2
    assert_same(recorded, first)
    assert_same(replayed, first)


def test_replays_take_each_calls_own_inputs(device):
    model, plain = pair("qwen3", device)
    with replays() as seen:
        for length in (5, 6, 9, 12):
            mask = (torch.arange(19, device=device) < length).expand(3, 19)
            inputs = {"attention_mask": mask, "position_ids": mask.cumsum(1) * length}
            assert_near(results(model, **inputs), results(plain, **inputs), EXACT)
    assert len(seen) == 4


def test_calls_of_several_forms_take_turns(device):
    model, plain = pair("llama", device)
    kind = torch.device(device).type
    forms = [
        (contextlib.nullcontext, 9),
        (contextlib.nullcontext, 7),
        (torch.no_grad, 9),
        (lambda: torch.autocast(kind, torch.bfloat16), 9),
    ]
    with replays() as seen:
        for context, length in forms * 3:
            with context():
                found, expected = (m(tokens(m, 2, length)).logits for m in (model, plain))
            assert found.requires_grad == expected.requires_grad
            assert_near([found], [expected], 24)
    assert len(seen) == 2 * len(forms)


def test_generating_replays_over_a_growing_cache(device):
    model, plain = (each.eval() for each in pair("qwen3", device))
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    with replays() as seen:
        found = model.generate(tokens(model, 2, 5), min_new_tokens=8, max_new_tokens=8, **options)
    assert len(seen) >= 2 * 4
    expected = plain(found.sequences).logits[:, 4:-1]
    assert_near([torch.stack(found.logits, 1)], [expected], EXACT)


def test_a_setting_or_an_attention_function_that_changes_counts(device):
    model, plain = pair("mistral", device)
    settle(model)
    windows, functions = [], transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = functions["sdpa"]

    def attend(*args, **kwargs):
        windows.append(kwargs["sliding_window"])
        return 2 * sdpa(*args, **kwargs)[0], None

    with mock.patch.dict(functions._local_mapping, sdpa=attend):
        for window in (8, 8, 8, 5):
            model.config.sliding_window = plain.config.sliding_window = window
            assert_near(results(model), results(plain), EXACT)
            assert windows[-4:] == [window] * 4


@pytest.mark.parametrize(
    "statement",
    [
        "y + (x.sum().item() > 0)",
        "y + torch.rand(())",
        "y + self.factors[0]",
        "y + self.offset",
        "y[:, (x[0, :, 0] > -99).nonzero()[:, 0]]",
        "(self.__setattr__('calls', self.calls + 1), y + self.calls)[1]",
        "y + self.config.factors[0]",
    ],
)
def test_what_a_tape_cannot_hold_runs_every_time(device, statement):
    """The forward is made in transformers' own namespace, as a later version's would be."""
    forward = eval(
        f"lambda self, x: (y := self.down_proj(self.up_proj(x)), {statement})[1]",
        vars(modeling_llama),
    )
    model, plain = pair("llama", device)
    factors, offset = [1.0], torch.zeros(128, device=device)
    for each in (model, plain):
        each.config.factors = factors
        for layer in each.model.layers:
            vars(layer.mlp).update(factors=factors, offset=offset, calls=0)
    with mock.patch.object(modeling_llama.LlamaMLP, "forward", forward), replays() as seen:
        for step in range(4):
            factors[0] = step + 1.0
            found = []
            for each in (model, plain):
                torch.manual_seed(step)
                found.append(results(each, use_cache=False)[:1])
            assert_near(*found, EXACT)
    assert not seen


def test_a_tape_holds_no_input_cache_or_replaced_weight(device):
    model, _ = pair("llama", device)
    layer, held = layers_of(model)[0], []

    def note(_, args, kwargs):
        held.extend(map(weakref.ref, (args[0], kwargs["past_key_values"])))

    with layer.register_forward_pre_hook(note, with_kwargs=True), replays() as seen:
        settle(model)
        results(model)
    held.append(weakref.ref(layer.mlp.up_proj.weight))
    layer.mlp.up_proj.weight = copy.deepcopy(layer.mlp.up_proj.weight)
    assert seen
    assert [reference() for reference in held] == [None] * 7


def test_threads_share_a_model(device):
    model, _ = pair("qwen3", device, attn_implementation="eager")
    inputs = [tokens(model, 2, 9).roll(i) for i in range(24)]

    @torch.no_grad()
    def logits(x):
        return model(x).logits

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(logits, inputs))
    assert_same(found, list(map(logits, inputs)))


def test_checkpointed_passes_hold_no_old_attribute(device):
    model, _ = pair("llama", device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layer, weights, inputs = layers_of(model)[0].mlp.up_proj, [], []
    prune.l1_unstructured(layer, "weight", 0.5)
    for length in range(3, 9):
        inputs.append(model.model.embed_tokens(tokens(model, 2, length)))
        model(inputs_embeds=inputs[-1]).logits.sum().backward()
        weights.append(weakref.ref(layer.weight))
    assert [weight() is None for weight in weights] == [True] * 5 + [False]


def test_odd_arguments_and_patches_that_come_and_go(device):
    model, plain = pair("llama", device)
    graph = torch.eye(3, device=device).to_sparse_csr()
    with mock.patch.object(modeling_llama.LlamaRMSNorm, "train"):
        proofs.lookups.cache_clear()
        settle(model, graph=graph)
    settle(model)
    assert_near(results(model), results(plain), EXACT)
