"""The training examples in a small form, and those in docs/pytorch.md."""

import re
import runpy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fp8d.torch
from torch_testing import needs_engine, tiny_model


@pytest.fixture
def run(device, repo_root, capsys):
    def output(name, *arguments):
        example = runpy.run_path(str(repo_root / "examples" / name))
        example["main"](["--device", device, *map(str, arguments)])
        return capsys.readouterr().out

    return output


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([^\s,]+)", output)]


SMALL = ["--steps=20", "--batch=2", "--context=32", "--width=64", "--depth=1"]


@needs_engine
def test_train_transformer_learns_as_in_bf16(run):
    fp8, bf16 = (run("train_transformer.py", *SMALL, *mode) for mode in ([], ["--bf16"]))
    first, _, held_out = losses(fp8)
    assert held_out < first - 1
    assert losses(fp8) != losses(bf16)
    assert losses(fp8) == pytest.approx(losses(bf16), rel=0.03)
    assert "tokens/s" in fp8
    assert "blocks.0.qkv" in fp8
    assert "blocks.0.qkv" not in bf16


@needs_engine
def test_train_transformer_on_a_file_with_a_server(run, server, tmp_path):
    (tmp_path / "text").write_bytes(b"\xff is not UTF-8. " * 100)
    options = ["--text", tmp_path / "text", "--server", server.unix_address]
    assert losses(run("train_transformer.py", *SMALL, *options))[-1] < 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--width=100", "multiple of 64"),
        ("--steps=0", "--steps must be at least 1"),
        ("--text=absent", "No such file"),
        ("--text=short", "has 3 bytes, but a context of 32 needs 330"),
    ],
)
@needs_engine
def test_train_transformer_refuses(run, capsys, tmp_path, monkeypatch, option, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("abc")
    with pytest.raises(SystemExit):
        run("train_transformer.py", *SMALL, option)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "layers", "served"), [("llama", 14, False), ("gpt2", 8, False), ("llama", 14, True)]
)
@needs_engine
def test_finetune(run, server, tmp_path, family, layers, served):
    before = tiny_model(family)
    before.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "times": 1, "is": 2, ".": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    options = ["--steps=8", "--context=16", "--learning-rate=0.01", "--out", tmp_path / "out"]
    options += ["--server", server.unix_address] if served else []
    output = run("finetune.py", "--model", tmp_path, *options)
    assert losses(output)[-1] < losses(output)[0] - 1
    assert f"{layers} layers ran in FP8" in output
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert list(after.state_dict()) == list(before.state_dict())


def test_conv1d_has_pytorchs_gradients(session, device):
    layer = transformers.pytorch_utils.Conv1D(24, 40).to(device)
    x, dy = torch.randn(64, 40, device=device), torch.randn(64, 24, device=device)
    inputs = [x.requires_grad_(), *layer.parameters()]
    expected = [layer(x), *torch.autograd.grad(layer(x), inputs, dy)]
    assert isinstance(fp8d.torch.convert(layer, session, "bf16"), fp8d.torch.TransposedLinear)
    found = [layer(x), *torch.autograd.grad(layer(x), inputs, dy)]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_sync_weights(run, server):
    output = run("sync_weights.py", "--server", server.unix_address, "--steps=2", "--width=200")
    errors = re.findall(r"is (\S+)% off", output)
    assert len(errors) == 2
    assert all(0 < float(error) < 5 for error in errors)


@needs_engine
def test_the_manual(server, repo_root, tmp_path, monkeypatch):
    manual = (repo_root / "docs" / "pytorch.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples).replace("127.0.0.1:50051", server.address), {})


@needs_engine
@pytest.mark.parametrize(
    "page", ["pytorch-reference.md", "finetuning.md", "diagnosis.md", "experts.md"]
)
def test_the_other_pages(repo_root, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (repo_root / "docs" / page).read_text()
    if page == "pytorch-reference.md":
        text = text.partition("## Many ranks")[0]  # The example of FSDP2 needs several ranks.
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    torch.manual_seed(0)
    exec("\n".join(examples), {})
