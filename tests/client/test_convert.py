"""`fp8ctl convert` end to end. What it writes is read with safetensors and PyTorch."""

import contextlib
import json
import math
import os
import pty
import resource
import shutil
import socket
import struct
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_fp8ctl import FP8CTL, fp8ctl, raw, refusal, report, sqnr

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
SCHEMES = {
    "block": ("_scale_inv", 128, 128),
    "channel": ("_scale", 1, None),
    "tensor": ("_scale", None, None),
    "mxfp8": ("_scale", 1, 32),
}
LAYER = "model.layers.0."
Q, K, V, OUT = (f"{LAYER}self_attn.{x}_proj.weight" for x in "qkvo")
UP, DOWN = (f"{LAYER}mlp.{x}_proj.weight" for x in ("up", "down"))
LINEAR = {Q, K, V, OUT, UP, DOWN}
# DOWN has partial blocks and groups.
CAST = {"channel": LINEAR, "tensor": LINEAR, "block": LINEAR - {DOWN}, "mxfp8": LINEAR - {DOWN}}
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def write_model(folder, tensors, **config):
    """Two shards, which take the tensors in turn."""
    Path(folder).mkdir(exist_ok=True)
    where = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
    for shard in SHARDS:
        part = {name: tensor for name, tensor in tensors.items() if where[name] == shard}
        save_file(part, Path(folder, shard), metadata={"format": "pt", "note": "für"})
    Path(folder, INDEX).write_text(json.dumps({"metadata": {"kept": 1}, "weight_map": where}))
    config = {"model_type": "llama", "vocab_size": 50} | config
    Path(folder, "config.json").write_text(json.dumps(config))


def read_model(folder):
    shards = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in load_file(shard).items()}


def read_json(*path):
    return json.loads(Path(*path).read_text())


def edit_json(path, change):
    value = read_json(path)
    change(value)
    Path(path).write_text(json.dumps(value))


def files_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def spread(scales, shape, *group):
    """A scale for each element."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    scales = torch.atleast_2d(scales.float())
    for axis, size in zip((-2, -1), group, strict=True):
        scales = scales.repeat_interleave(size or shape[axis], axis).narrow(axis, 0, shape[axis])
    return scales


def scales_of(stored, name, scheme):
    suffix, *group = SCHEMES[scheme]
    return spread(stored[name + suffix], stored[name].shape, *group)


def check_cast(original, stored, name, scheme):
    """Each byte is a nearest FP8 value under the stored scale. Returns the SQNR to expect."""
    scales = scales_of(stored, name, scheme)
    exact, found = original.float() / scales, stored[name].float()
    nearest = exact.to(torch.float8_e4m3fn).float()
    assert stored[name].dtype == torch.float8_e4m3fn
    assert ((found - exact).abs() <= (nearest - exact).abs() + exact.abs() * 1e-6).all()
    assert exact.abs().max() < 448.001
    return pytest.approx(sqnr(original, found * scales), abs=1e-3)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    torch.manual_seed(0)
    tensors = {
        "model.embed_tokens.weight": torch.randn(50, 256).bfloat16(),
        "model.words.weight": torch.randn(50, 8),
        Q: torch.randn(256, 256).bfloat16(),
        K: torch.randn(128, 256).bfloat16() * 3,
        V: torch.randn(128, 256).bfloat16() / 3,
        OUT: torch.randn(256, 256).half() / 1000,
        DOWN: torch.randn(130, 257) * torch.logspace(-2, 2, 130)[:, None],
        LAYER + "mlp.down_proj.bias": torch.randn(130),
        LAYER + "mlp.gate.weight": torch.randn(4, 256).bfloat16(),
        UP: torch.zeros(128, 384).bfloat16(),
        LAYER + "投影é.weight": torch.randn(3, 5).bfloat16(),
        LAYER + "conv.weight": torch.randn(4, 4, 3),
        "model.norm.weight": torch.ones(255).bfloat16(),
        "temperature": torch.tensor(0.07),
        "no.tokens": torch.empty(0, 8),
        "ids": torch.arange(6).reshape(2, 3),
    }
    write_model("in", tensors)
    Path("in/tokenizer.json").write_text("{}")
    return tensors


@pytest.mark.parametrize("scheme", SCHEMES)
def test_converts_and_converts_back(model, scheme, device):
    result = report("convert", "in", "out", "--scheme", scheme, "--device", device)
    stored, suffix, cast = read_model("out"), SCHEMES[scheme][0], CAST[scheme]
    assert stored.keys() == model.keys() | {name + suffix for name in cast}
    assert {row["name"] for row in result["tensors"]} == cast
    assert all(raw(stored[name]) == raw(model[name]) for name in model.keys() - cast)
    assert (
        raw(stored[K + suffix])[:2]
        == {
            "block": (torch.float32, (1, 2)),
            "channel": (torch.bfloat16, (128, 1)),
            "tensor": (torch.bfloat16, ()),
            "mxfp8": (torch.uint8, (128, 8)),
        }[scheme]
    )

    *inexact, zeros = result["tensors"]
    assert zeros["sqnr_db"] is None
    assert (scales_of(stored, zeros["name"], scheme) > 0).all()
    assert inexact == sorted(inexact, key=lambda row: row["sqnr_db"])
    for row in inexact:
        name = row["name"]
        assert row["sqnr_db"] == check_cast(model[name], stored, name, scheme)
        assert row["sqnr_db"] > 29
        assert row["flushed"] == ((stored[name].float() == 0) & (model[name] != 0)).sum()

    index = read_json("out", INDEX)
    assert index["weight_map"] == {name: s for s in SHARDS for name in load_file(f"out/{s}")}
    assert index["metadata"] == {"kept": 1, "total_size": sum(t.nbytes for t in stored.values())}
    assert safe_open(f"out/{SHARDS[0]}", "pt").metadata() == {"format": "pt", "note": "für"}
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    assert result["output_bytes"] == sum(map(len, files_of("out").values()))
    assert report("verify", "in", "out")["tensors"] == result["tensors"]

    fp8ctl("convert", "out", "back", "--scheme=bf16")
    for name in cast:
        model[name] = (stored[name].float() * scales_of(stored, name, scheme)).bfloat16()
    assert {n: raw(t) for n, t in read_model("back").items()} == {n: raw(model[n]) for n in model}
    assert read_json("back/config.json") == read_json("in/config.json")


def test_writes_the_config_that_loaders_read(model):
    def compressed(weights, inputs, layout="float-quantized"):
        floats = {"num_bits": 8, "type": "float", "symmetric": True}
        group = {
            "targets": ["Linear"],
            "weights": floats | weights | {"dynamic": False},
            "input_activations": floats | inputs | {"dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
        }

    groups = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    block = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    for scheme, expected in {
        "block": {"quant_method": "fp8"} | block,
        "channel": compressed({"strategy": "channel"}, {"strategy": "token"}),
        "tensor": compressed({"strategy": "tensor"}, {"strategy": "tensor"}),
        "mxfp8": compressed(groups, groups, "mxfp8-quantized"),
    }.items():
        fp8ctl("convert", "in", scheme, "--scheme", scheme)
        config = read_json(scheme, "config.json")
        settings = config["quantization_config"]
        for key in (
            ["ignored_layers", "modules_to_not_convert"] if scheme == "block" else ["ignore"]
        ):
            assert {"model.words", LAYER + "mlp.gate", LAYER + "投影é"} < set(settings.pop(key))
        assert config == read_json("in/config.json") | {"quantization_config": expected}


def test_mxfp8_makes_the_whole_model_bf16(model):
    write_model("in", model, dtype="float32", text_config={"torch_dtype": "float32"})
    assert "becomes bf16" in report("convert", "in", "out", "--scheme=mxfp8")["warnings"][-1]
    stored, config = read_model("out"), read_json("out/config.json")
    for name in DOWN, "temperature", LAYER + "conv.weight":
        assert raw(stored[name]) == raw(model[name].bfloat16())
    assert config["dtype"] == config["text_config"]["torch_dtype"] == "bfloat16"
    assert report("verify", "in", "out")["ok"]


def test_mxfp8_keeps_an_fp64_tensor_of_an_fp32_model(model):
    table = torch.arange(8, dtype=torch.float64) / 3
    write_model("in", model | {"table": table}, dtype="float32")
    fp8ctl("convert", "in", "out", "--scheme=mxfp8")
    assert raw(read_model("out")["table"]) == raw(table)


def test_an_fp8_input_keeps_its_own_parameters_and_has_no_packed_ones(model):
    fp8ctl("convert", "in", "out")
    own, config = {LAYER + "q_scale": torch.rand(8)}, read_json("out/config.json")
    write_model("out", read_model("out") | own | {LAYER + "k_scale": torch.ones(())}, **config)
    fp8ctl("convert", "out", "back", "--scheme=bf16")
    assert read_model("back").keys() == model.keys() | own.keys()
    write_model("out", read_model("out") | {"a_blocks": torch.ones(2, 2).byte()}, **config)
    assert "quantized, but not to FP8" in refusal("convert", "out", "new", "--scheme=bf16")


def test_block_scales_are_the_least_powers_of_two_that_fit(model):
    fp8ctl("convert", "in", "out", "--scheme=block")
    amax = torch.nn.functional.max_pool2d(model[Q].float().abs()[None], 128)[0]
    assert torch.equal(read_model("out")[Q + "_scale_inv"], (amax / 448).log2().ceil().exp2())


@pytest.mark.parametrize("first", SCHEMES)
@pytest.mark.parametrize("second", ["channel", "block"])
def test_converts_straight_from_one_scheme_to_another(model, first, second):
    model = {
        name: tensor.bfloat16() if name in LINEAR else tensor for name, tensor in model.items()
    }
    write_model("in", model)
    fp8ctl("convert", "in", "first", "--scheme", first, "--no-sync")
    fp8ctl("convert", "first", "straight", "--scheme", second, "--no-sync")
    fp8ctl("convert", "first", "wide", "--scheme=bf16", "--no-sync")
    fp8ctl("convert", "wide", "round", "--scheme", second, "--no-sync")
    assert files_of("straight") == files_of("round")
    assert report("verify", "first", "straight")["ok"]


def test_the_default_scheme_suits_any_shape(model):
    plan = report("convert", "in", "out", "--dry-run")
    assert (plan["scheme"], plan["warnings"]) == ("channel", [])


def test_channel_scales_have_the_weights_own_type(model):
    fp8ctl("convert", "in", "out", "--scheme=channel")
    stored = read_model("out")
    for name in LINEAR:
        scale = stored[name + "_scale"]
        assert scale.dtype == model[name].dtype
        assert torch.equal(scale.bfloat16().float(), scale.float())
    assert (stored[DOWN].float().abs().amax(1) == 448).all()


def test_fused_weights_share_a_tensor_scale(model):
    for folder, flags, names in (("a", [], [K, K, K]), ("b", ["--separate-scales"], [Q, K, V])):
        fp8ctl("convert", "in", folder, "--scheme=tensor", *flags)
        scales = [float(read_model(folder)[name + "_scale"]) for name in (Q, K, V)]
        least = [float(model[name].abs().max()) / 448 for name in names]
        assert all(1 <= scale / fit < 1 + 2**-7 for scale, fit in zip(scales, least, strict=True))


def test_narrow_scales_of_several_pieces_lie_in_order():
    weight = torch.linspace(1, 30, 2100)[:, None].repeat(1, 2100).bfloat16()
    write_model("in", {DOWN: weight, "model.norm.weight": torch.ones(1)})
    fp8ctl("convert", "in", "out", "--scheme=channel", "--no-sync")
    scales = read_model("out")[DOWN + "_scale"].float()
    torch.testing.assert_close(scales * 448, weight[:, :1].float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_of_several_pieces_is_the_same_from_any_server(scheme, server):
    torch.manual_seed(0)
    weight = torch.randn(1152, 2176) * torch.linspace(1, 30, 1152)[:, None]
    write_model("in", {DOWN: weight, "model.embed_tokens.weight": torch.randn(50, 50_000)})
    [row] = report("convert", "in", "out", "--scheme", scheme, "--device=cpu")["tensors"]
    assert row["sqnr_db"] == check_cast(weight, read_model("out"), DOWN, scheme)
    assert report("verify", "in", "out")["tensors"] == [row]
    for folder, address in (("tcp", server.address), ("unix", server.unix_address)):
        fp8ctl("convert", "in", folder, "--scheme", scheme, "--server", address, "--no-sync")
        assert files_of(folder) == files_of("out")


def test_lists_nonfinite_values_first(model):
    model[V][0, :2] = torch.tensor([torch.inf, torch.nan])
    write_model("in", model)
    result = fp8ctl("convert", "in", "out", "--scheme=channel")
    first = result.stdout.splitlines()[1].split()
    assert (first[0], first[-1]) == (V, "2")
    assert "2 nonfinite values" in result.stderr
    assert read_model("out")[V + "_scale"].isfinite().all()
    assert report("verify", "in", "out")["tensors"][0]["nonfinite"] == 2


@pytest.mark.parametrize("scheme", ["channel", "tensor", "block"])
def test_measures_values_at_the_ends_of_the_range(scheme):
    torch.manual_seed(0)
    tensors = {
        Q: torch.rand(128, 128) * 3e38,
        DOWN: torch.randn(128, 128) * 1e-12,
        OUT: torch.full((128, 128), 1e-37),
    }
    write_model("in", tensors)
    tiny, *others = report("convert", "in", "out", "--scheme", scheme)["tensors"]
    assert (tiny["name"], tiny["flushed"], tiny["sqnr_db"]) == (OUT, 128 * 128, 0)
    for row in others:
        expected = check_cast(tensors[row["name"]], read_model("out"), row["name"], scheme)
        assert row["sqnr_db"] == expected


def test_the_report_is_short_and_ends_with_the_warnings():
    torch.manual_seed(0)
    tensors = {f"layers.{i}.mlp.up_proj.weight": torch.randn(2, 32) for i in range(23)}
    write_model("in", tensors | {DOWN: torch.randn(2, 30)})
    command = [FP8CTL, "convert", "in", "my out", "--scheme=mxfp8"]
    lines = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()
    rows = report("verify", "in", "my out")["tensors"]
    assert len(rows) == 23
    assert [line.split()[0] for line in lines[2:22]] == [row["name"] for row in rows[:20]]
    assert lines[22] == "and 3 more, which --json lists"
    assert "stays wide: its rows are not multiples of 32" in lines[0]
    assert lines[-2:] == [lines[0], "to check that it loads: python -m fp8d.check in 'my out'"]


def test_dry_run_gives_the_plan_and_the_sizes(model):
    plan = report("convert", "in", "out", "--dry-run", "--server=unix:none")
    text = fp8ctl("convert", "in", "out", "--dry-run").stdout
    assert os.listdir() == ["in"]
    assert "a copy (not known to load as FP8)" in text
    assert {row["name"] for row in plan["tensors"]} == LINEAR
    fp8ctl("convert", "in", "out")
    sizes = {name: len(data) for name, data in files_of("out").items()}
    assert {file["name"]: file["bytes"] for file in plan["files"]} == sizes


def test_skip_and_only(model):
    patterns = ["--only=self_attn", "--only=up_proj", "--skip=0.*.o_proj"]
    result = report("convert", "in", "out", "--scheme=block", *patterns)
    assert {row["name"] for row in result["tensors"]} == {Q, K, V, UP}
    ignored = read_json("out/config.json")["quantization_config"]["ignored_layers"]
    assert {OUT.removesuffix(".weight"), DOWN.removesuffix(".weight")} < set(ignored)
    assert report("verify", "in", "out")["ok"]
    assert "refuse the mix" in fp8ctl("convert", "in", "mixed", "--skip=k_proj").stderr
    assert "matches no tensor" in refusal("convert", "in", "new", "--skip=down")
    assert "no linear weight" in refusal("convert", "in", "new", "--skip=*")
    assert "no patterns" in refusal("convert", "in", "new", "--skip=*", "--scheme=bf16", status=2)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [("lm_head", "no matrix in the shards"), ("gate", "not known to load as FP8")],
)
def test_only_refuses_a_weight_that_always_stays(model, pattern, reason):
    message = refusal("convert", "in", "out", "--only", pattern, "--only=q_proj")
    assert f'"{pattern}" matches nothing that can be converted ({reason})' in message


def test_warns_of_blocks_that_loaders_cut(model):
    def warned(word, *flags, scheme="block"):
        plan = report("convert", "in", "out", "--dry-run", "--scheme", scheme, *flags)
        warnings = plan["warnings"]
        return {warning.split('"')[1] for warning in warnings if word in warning}

    write_model("in", model, num_key_value_heads=1)
    assert warned("stays wide: its sides are not multiples of 128") == {DOWN}
    assert warned("--tp", "--tp=2") == {UP}
    assert warned("--tp", "--tp=4") == {UP, Q, OUT}
    assert warned("", "--tp=4", scheme="channel") == set()


def test_finds_a_model_in_the_hub_cache_by_its_name(model, monkeypatch):
    entry = Path("home/hub/models--team--tiny")
    (entry / "refs").mkdir(parents=True)
    (entry / "refs/main").write_text("abc")
    shutil.copytree("in", entry / "snapshots/abc")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", "home")
    assert "fp8d.check team/tiny out" in fp8ctl("convert", "team/tiny", "out").stdout
    assert report("verify", "team/tiny", "out")["ok"]
    assert "run: hf download team/other" in refusal("convert", "team/other", "new")


def test_reads_a_cache_of_links_and_leaves_out_other_weights(model):
    fp8ctl("convert", "in", "plain")
    snapshot = Path("entry/snapshots/abc")
    snapshot.mkdir(parents=True)
    for name in os.listdir("in"):
        (snapshot / name).symlink_to(f"../../../in/{name}")
    others = ["consolidated.safetensors", "original/model.pth", "pytorch_model.bin"]
    for name in [*others, "templates/a.jinja", ".git/HEAD"]:
        (snapshot / name).parent.mkdir(exist_ok=True)
        (snapshot / name).write_text("text")
    assert "snapshots/" in refusal("convert", "entry", "out")
    assert report("convert", snapshot, "out")["left_out"] == others
    assert files_of("out") == files_of("plain") | {"templates/a.jinja": b"text"}
    assert not any(path.is_symlink() for path in Path("out").iterdir())


def test_leaves_out_only_other_forms_of_the_model(model):
    def left_out(*names):
        for name in names:
            Path("in", name).parent.mkdir(exist_ok=True)
            Path("in", name).write_text("text")
        return fp8ctl("convert", "in", "out", "--dry-run").stderr.splitlines()[-1]

    parts = ["2_Dense/pytorch_model.bin", "2_Dense/model.safetensors", "spk_dict.pt", "vad.onnx"]
    parts += ["value_head.safetensors", "adapter_config.json", "adapter_model.safetensors"]
    parts += ["model_head.bin", "checkpoint-notes/a.md"]
    assert left_out(*parts, "params.json", "checkpoint-500/a") == "note: not copied: checkpoint-500"
    copies = ["consolidated.safetensors", "model.fp16.safetensors", "onnx/a.onnx_data", "q4.gguf"]
    copies += ["optimizer.pt", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"]
    copies += ["original/consolidated.00.pth", "tf_model.h5"]
    dropped = ", ".join(sorted([*copies, "params.json", "checkpoint-500"]))
    assert left_out(*copies) == "note: not copied: " + dropped
    fp8ctl("convert", "in", "out")
    assert files_of("out").keys() == {*parts, *SHARDS, INDEX, "config.json", "tokenizer.json"}


def test_reads_a_padded_unaligned_shard_and_a_config_from_windows():
    weight = torch.tensor([[7.0, -1], [2, 3.5]])
    header = {
        DOWN: {"dtype": "F32", "shape": [2, 2], "data_offsets": [1, 17]},
        "flag": {"dtype": "BOOL", "shape": [], "data_offsets": [0, 1]},
    }
    text = json.dumps(header).encode() + b"     "
    Path("in").mkdir()
    data = struct.pack("<Q", len(text)) + text + b"\1" + raw(weight)[2]
    Path("in/model.safetensors").write_bytes(data)
    config = {"limit": [-math.inf, math.inf], "name": 'é \\" NaN Infinity', "eps": 1e-5}
    text = json.dumps(config, indent=1, ensure_ascii=False)
    Path("in/config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    fp8ctl("convert", "in", "out", "--scheme=tensor")
    stored = read_model("out")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    assert torch.equal(stored[DOWN].float() * stored[DOWN + "_scale"], weight)
    assert stored["flag"].item() is True
    assert config.items() < read_json("out/config.json").items()


def put(name, text):
    return lambda: Path("in", name).write_text(text)


def remove(*names):
    return lambda: [Path("in", name).unlink() for name in names]


def index_entry(name, shard):
    return lambda: edit_json(f"in/{INDEX}", lambda index: index["weight_map"].update({name: shard}))


def rewritten(tensors=None, **config):
    return lambda: write_model("in", read_model("in") | (tensors or {}), **config)


BAD_MODELS = {
    f"{SHARDS[1]}: a Git LFS pointer": [put(SHARDS[1], LFS_POINTER)],
    "tokenizer.json: a Git LFS pointer": [put("tokenizer.json", LFS_POINTER)],
    "truncated": [lambda: os.truncate(f"in/{SHARDS[0]}", 5000)],
    "finish the download": [remove(SHARDS[1])],
    "is one of 2": [remove(INDEX, SHARDS[1])],
    "is gone": [remove(SHARDS[1]), lambda: os.symlink("blob", f"in/{SHARDS[1]}")],
    "pickle": [remove(INDEX, *SHARDS), put("pytorch_model.bin", "")],
    'already quantized, by the method "awq"': [
        rewritten(quantization_config={"quant_method": "awq"})
    ],
    "but its scale": [rewritten({Q: torch.ones(2, 2).to(torch.float8_e4m3fn)})],
    "quantized, but not to FP8": [rewritten({Q + "_scale": torch.ones(1)})],
    "a PEFT adapter": [rewritten({LAYER + "fc.base_layer.weight": torch.ones(2, 2)})],
    "holds a PEFT adapter": [
        lambda: os.rename(f"in/{SHARDS[0]}", "in/adapter_model.safetensors"),
        remove(INDEX, SHARDS[1]),
    ],
    "a diffusers model": [rewritten(_diffusers_version="0.30.0")],
    "Conv1D": [rewritten(model_type="gpt2")],
    '"a/../../x.safetensors" is outside': [index_entry(Q, "a/../../x.safetensors")],
    '"/x.safetensors" is outside': [index_entry(Q, "/x.safetensors")],
    "which lacks it": [index_entry("ghost", SHARDS[0])],
    "is also in": [lambda: shutil.copy(f"in/{SHARDS[0]}", f"in/{SHARDS[1]}")],
    "remove the stale one": [put("model.safetensors", "")],
    "has no config.json": [remove("config.json")],
    "config.json: not valid": [put("config.json", '{"a": 1,}')],
    "weight_map": [put(INDEX, "{}")],
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_refuses_a_bad_model_by_its_cause(model, cause):
    for step in BAD_MODELS[cause]:
        step()
    assert cause in refusal("convert", "in", "out")


def test_overwrites_nothing(model):
    before = files_of("in")
    os.symlink("in", "link")
    for output in ("in", "./in/", "link", "link/fp8", "new/../in"):
        assert "into the input" in refusal("convert", "in", output)
    assert "not empty" in refusal("convert", "in", ".")
    assert "unix:none" in refusal("convert", "in", "out", "--server=unix:none")
    fp8ctl("convert", "in", "out")
    assert "not empty, it holds a finished model; name a new" in refusal("convert", "in", "out")
    assert files_of("in") == before


def test_a_failed_write_leaves_nothing_that_loads(model):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    assert (
        "cannot write"
        in fp8ctl("convert", "in", "out", status=1, preexec_fn=limit_file_size).stderr
    )
    assert os.listdir("out") == [".fp8ctl-unfinished"]
    assert "unfinished" in refusal("verify", "in", "out")
    assert report("convert", "in", "out")["resumed_bytes"] == 0
    assert report("verify", "in", "out")["ok"]


@pytest.fixture
def interrupted(model, shared_server):
    """`out` is unfinished, since the server refused the longest name. `whole` is finished."""
    write_model(
        "in", model | {f"layers.{'9' * 100}.mlp.up_proj.weight": torch.ones(4, 4).bfloat16()}
    )
    server = shared_server("cpu", max_name_bytes=100).address
    assert "resumes" in fp8ctl("convert", "in", "out", "--server", server, status=1).stderr
    assert os.listdir("out") == [".fp8ctl-unfinished"]
    return report("convert", "in", "whole")


@pytest.mark.parametrize("accident", ["none", "torn journal", "half published"])
def test_resumes(interrupted, accident):
    hidden = Path("out/.fp8ctl-unfinished")
    if accident == "torn journal":
        (hidden / "journal").write_bytes((hidden / "journal").read_bytes()[:-5] + bytes(200))
    if accident == "half published":
        (hidden / "files" / SHARDS[0]).rename(f"out/{SHARDS[0]}")
    result = report("convert", "in", "out")
    assert 0 < result["resumed_bytes"] < result["input_bytes"]
    assert result["tensors"] == interrupted["tensors"]
    assert files_of("out") == files_of("whole")


@pytest.mark.parametrize("flags", [[], ["--skip=o_proj"]])
def test_starts_over_if_the_input_or_the_options_changed(interrupted, flags):
    if not flags:
        with open(f"in/{SHARDS[0]}", "r+b") as shard:
            shard.seek(-2, os.SEEK_END)
            shard.write(b"\1\1")
        os.utime(f"in/{SHARDS[0]}", (1, 1))
    assert "starting over" in fp8ctl("convert", "in", "out", *flags).stderr
    fp8ctl("convert", "in", "fresh", *flags)
    assert files_of("out") == files_of("fresh")


def test_resumes_after_a_kill_and_admits_one_writer(model, shared_server):
    host, port = shared_server("cpu").address.split(":")
    journal = Path("out/.fp8ctl-unfinished/journal")
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        relay.settimeout(60)
        address = f"--server=127.0.0.1:{relay.getsockname()[1]}"
        process = stack.enter_context(subprocess.Popen([FP8CTL, "convert", "in", "out", address]))
        stack.callback(process.kill)
        near = stack.enter_context(relay.accept()[0])
        far = stack.enter_context(socket.create_connection((host, int(port))))
        # The relay passes the greeting but no whole weight, so the copies end and the casts cannot.
        allowance = {near: 16384, far: 1 << 20}
        while not (journal.exists() and journal.read_bytes().partition(b"pieces\n")[2]):
            assert process.poll() is None
            for source, sink in ((near, far), (far, near)):
                with contextlib.suppress(BlockingIOError):
                    data = source.recv(allowance[source], socket.MSG_DONTWAIT)
                    allowance[source] -= len(data)
                    sink.sendall(data)
            time.sleep(0.01)
        assert "another fp8ctl" in refusal("convert", "in", "out")
    assert os.listdir("out") == [".fp8ctl-unfinished"]
    assert report("convert", "in", "out")["resumed_bytes"] > 0
    fp8ctl("convert", "in", "whole")
    assert files_of("out") == files_of("whole")


def test_shows_progress_on_a_terminal(model):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        command = [FP8CTL, "convert", "in", "out", "--scheme=channel"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=stderr, check=True, timeout=120)
        assert shown.read(2) == b"\r["
