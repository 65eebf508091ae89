"""The training examples in a small form, and those in docs/pytorch.md."""

import re
import runpy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fp8d.torch


@pytest.fixture
def run(server, device, repo_root, capsys):
    def output(name, *arguments):
        example = runpy.run_path(str(repo_root / "examples" / name))
        example["main"](["--server", server.unix_address, "--device", device, *map(str, arguments)])
        return capsys.readouterr().out

    return output


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def tiny_model(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, **sizes, intermediate_size=64, bos_token_id=0, eos_token_id=0
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def test_train_transformer(run):
    first, held_out = losses(run("train_transformer.py", "--steps=20", "--batch=2", "--width=64"))
    assert held_out < first - 1


@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("gpt2", 8)])
def test_finetune(run, tmp_path, family, layers):
    before = tiny_model(family)
    before.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "times": 1, "is": 2, ".": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    options = ["--steps=8", "--context=16", "--learning-rate=0.01", "--out", tmp_path / "out"]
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


def test_sync_weights(run):
    errors = re.findall(r"is (\S+)% off", run("sync_weights.py", "--steps=2", "--width=200"))
    assert len(errors) == 2
    assert all(0 < float(error) < 5 for error in errors)


def test_the_manual(server, repo_root, tmp_path, monkeypatch):
    manual = (repo_root / "docs" / "pytorch.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual.partition("## Many ranks")[0], re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples).replace("127.0.0.1:50051", server.address), {})
