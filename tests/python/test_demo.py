"""examples/demo.py, as ./dev demo runs it."""

import re
import subprocess
import sys

import numpy as np
import pytest

import reference
from reference import normal

save_file = pytest.importorskip("safetensors.numpy").save_file


@pytest.fixture
def demo(repo_root, bin_dir):
    def run(*arguments):
        command = [sys.executable, repo_root / "examples" / "demo.py", *arguments]
        command += ["--server-binary", bin_dir / "fp8d"]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    return run


def test_seeded_data(demo, device):
    result = demo("--device", device)
    assert result.returncode == 0, result.stderr
    assert f"Device: {device}" in result.stdout
    assert len(re.findall(r" 3\d\.\d dB +2\.00x\n", result.stdout)) == 4
    assert len(re.findall(r"\n  \w+( +[2-5]\d\.\d dB){3}(?=\n)", result.stdout)) == 6
    kernels = result.stdout.partition("Kernel times")[2]
    assert len(re.findall(r"\n  \w+ +[1-9]\d* +[\d,.]+ +[\d,.]+", kernels)) >= 3


def test_a_file_of_mixed_tensors(demo, tmp_path):
    tensors = {
        "a": normal((33, 65), "bf16"),
        "huge": np.zeros((5000, 1000), np.float16),
        "ids": np.ones((4, 4), np.int64),
        "spoiled": np.float32([[np.nan, 1]]),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    result = demo(tmp_path / "model.safetensors")
    assert (result.returncode, result.stderr) == (0, "")
    assert "3 of the 4 tensors in model.safetensors, 1 of them in part" in result.stdout
    assert f"{reference.quantize(tensors['a']).scale:.6g}" in result.stdout


@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing", "no such file"), ("truncated", "not a readable"), ("integers", "no fp32")],
)
def test_a_bad_file_gets_one_line(demo, tmp_path, name, cause):
    save_file({"ids": np.ones((4, 4), np.int64)}, tmp_path / "integers")
    (tmp_path / "truncated").write_bytes((tmp_path / "integers").read_bytes()[:-9])
    result = demo(tmp_path / name)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"demo: {tmp_path / name}: {cause}")
