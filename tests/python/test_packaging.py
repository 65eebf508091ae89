"""The client installs with no compiler, and works with nothing but its declared dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

OLDEST = ["grpcio==1.62.3", "protobuf==4.25.3", "numpy==1.26.4"]
PROGRAM = """
import sys
import numpy as np
import fp8d

assert fp8d.__file__.startswith(sys.prefix), fp8d.__file__
with fp8d.connect(sys.argv[1]) as client, client.session() as session:
    q = session.quantize(np.float32([1, -2]), delayed="x")
    mx = session.quantize(np.float32([1, -2]), granularity="mx")
    session.step()
    resumed = client.session(state=session.state_dict())
    print(q.data.tolist(), q.dequantize().tolist(), mx.scale.item(), resumed.slot("x").scale)
    resumed.close()
    try:
        q.dequantize("bf16")
    except fp8d.InvalidArgumentError as error:
        print(error)
"""


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments, python=sys.executable):
    return run(sys.executable, "-m", "pip", "--python", python, "-q", *arguments)


@pytest.fixture(scope="module")
def source(repo_root, tmp_path_factory):
    """A copy of what the package is built from, so that no build writes into the checkout."""
    copy = tmp_path_factory.mktemp("source")
    probe = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0", "--timeout=5"]
    wheels = tmp_path_factory.mktemp("probe")
    if subprocess.run([*probe, "-d", wheels, "hatchling"], capture_output=True).returncode:
        pytest.skip("pip reaches no package index")
    shutil.copytree(repo_root / "client" / "python", copy / "client" / "python")
    for name in ("pyproject.toml", "VERSION", ".gitignore"):
        shutil.copy(repo_root / name, copy)
    return copy


@pytest.fixture
def assert_works(shared_server, tmp_path):
    def check(*requirements):
        run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
        python = tmp_path / "venv" / "bin" / "python"
        pip("install", "--no-compile", "--only-binary=:all:", *requirements, python=python)
        lines = run(python, "-c", PROGRAM, shared_server("cpu").address, cwd=tmp_path).splitlines()
        assert lines[0] == "[118, 254] [1.0, -2.0] 128.0 224.0"
        assert "install ml_dtypes" in lines[1]

    return check


def test_the_wheel_works_on_the_oldest_dependencies(source, tmp_path, assert_works):
    pip("wheel", "--no-deps", "-w", tmp_path, source)
    [wheel] = tmp_path.glob("fp8d-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"fp8d/py.typed", "fp8d/v1/service_pb2_grpc.pyi"} <= set(archive.namelist())
    assert_works(wheel, *OLDEST)


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
def test_an_install_from_git_works_on_the_newest_dependencies(source, assert_works):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=source)
    assert_works(f"git+{source.as_uri()}")


def test_optional_libraries_stay_unimported(shared_server):
    program = (
        "import sys, numpy, fp8d\n"
        "fp8d.connect(sys.argv[1]).quantize(numpy.ones(4, 'float16')).dequantize()\n"
        "print(sorted({'torch', 'ml_dtypes'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", program, shared_server("cpu").address]
    assert subprocess.check_output(command, text=True) == "[]\n"
