"""The engine's wheel and its install from git, as someone without the checkout uses them."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("FP8D_BIN_DIR", ROOT / "build/bin")).parent
TOOLCHAIN = ROOT / ".toolchain/env"
TOOL_PREFIX = f"{TOOLCHAIN}/bin/x86_64-conda-linux-gnu-"
SYSTEM_LIBRARY = re.compile(r"ld-linux|lib(c|dl|gcc_s|m|pthread|rt)\.so")
WITHOUT_CUDA = "--config-settings=cmake.define.FP8D_CUDA=OFF"

pytestmark = pytest.mark.skipif(
    not (TOOLCHAIN.is_dir() and (BUILD / "build.ninja").exists()),
    reason="packaging needs the toolchain and a build folder",
)

# Imports the given modules in order, then trains one layer in the engine and one on the server.
PROGRAM = """
import importlib, sys

site, address, *modules = sys.argv[1:]
sys.path.insert(0, site)
for module in modules:
    importlib.import_module(module)
import fp8d.torch, fp8d_engine, torch

assert fp8d_engine.__file__.startswith(site), fp8d_engine.__file__

def train(where):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(640, 384))
    x = torch.randn(256, 640, requires_grad=True)
    with fp8d.connect(address) as client, client.session() as session:
        plain = model(x)
        fp8d.torch.convert(model, session, where=where, filter=lambda *_: True)
        y = model(x)
        assert 0.01 < (y - plain).norm() / plain.norm() < 0.1
        y.square().sum().backward()
        return y, x.grad, model[0].weight.grad

print(list(map(torch.equal, train("local"), train("server"))))
"""


def run(*command, fails=False, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    return result.stdout + result.stderr if fails else result.stdout


@pytest.fixture(scope="module")
def package_index(tmp_path_factory):
    probe = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0", "--timeout=5"]
    probe += ["-d", tmp_path_factory.mktemp("probe"), "scikit-build-core"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("pip reaches no package index")


@pytest.fixture(scope="module")
def wheel(package_index, tmp_path_factory):
    folder = tmp_path_factory.mktemp("with a space")
    run(ROOT / "dev", "package", "--only", "engine", "--output", folder)
    [wheel] = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def site(wheel):
    site = wheel.parent / "site"
    run(sys.executable, "-m", "pip", "install", "--no-index", "--target", site, wheel)
    return site


@pytest.fixture
def assert_gives_the_servers_bits(shared_server, tmp_path):
    pytest.importorskip("torch")

    def check(site, *modules):
        # The number of threads and OpenBLAS's choice of kernels decide a product's last bits.
        shared = re.compile(r"OPENBLAS_.*|.*_NUM_THREADS")
        environment = {k: v for k, v in os.environ.items() if shared.fullmatch(k)}
        environment["PYTHONPATH"] = str(ROOT / "client/python")
        command = [sys.executable, "-c", PROGRAM, site, shared_server("cpu").address, *modules]
        assert run(*command, cwd=tmp_path, env=environment) == "[True, True, True]\n"

    return check


def binaries(site):
    module = site / "fp8d_engine/_native.abi3.so"
    return module, sorted(module.parent.glob("lib/*"))


def exported(binary):
    rows = map(str.split, run(f"{TOOL_PREFIX}nm", "-D", "--defined-only", binary).splitlines())
    return [name for _, kind, name in rows if kind != "A"]


def test_the_wheel_is_abi3_and_under_25_mb(wheel):
    version = (ROOT / "VERSION").read_text().strip()
    assert wheel.name == f"fp8d_engine-{version}-cp312-abi3-manylinux_2_28_x86_64.whl"
    assert wheel.stat().st_size < 25_000_000
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(f"fp8d_engine-{version}.dist-info/METADATA").decode()
    files = ["_native.abi3.so", "_native.pyi", "py.typed"]
    assert {f"fp8d_engine/{name}" for name in files} <= names
    assert "Requires-Dist" not in metadata


def test_the_wheel_has_the_licences_of_what_it_holds(site):
    licensed = {path.parent.name for path in site.glob("fp8d_engine/licenses/*/*")}
    assert {"cuda-cudart-static", "libabseil", "libstdcxx", "nanobind", "openblas"} <= licensed
    assert {"dlpack", "tbb"} <= licensed


def test_the_wheel_needs_only_glibc_2_28_and_holds_no_libtorch_or_grpc(site):
    module, libraries = binaries(site)
    held = {library.name for library in libraries}
    assert all(re.match(r"libfp8d_(absl_\w+|stdc\+\+|tbb)\.so", name) for name in held), held
    for binary in (module, *libraries):
        headers = run(f"{TOOL_PREFIX}objdump", "-p", binary)
        needed = set(re.findall(r"NEEDED +(\S+)", headers))
        assert all(map(SYSTEM_LIBRARY.match, needed - held)), (binary, needed)
        assert re.findall(r"(?:RPATH|RUNPATH) +(\S+)", headers) in (["$ORIGIN"], ["$ORIGIN/lib"])
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers)), default=0) <= 28


def test_the_wheel_shares_no_symbols_with_other_libraries(site):
    module, libraries = binaries(site)
    assert exported(module) == ["PyInit__native"]
    for library in libraries:
        assert [name for name in exported(library) if not name.startswith("fp8d_")] == []
    listing = run(f"{TOOL_PREFIX}nm", "-D", "--undefined-only", module, *libraries)
    imported = re.findall(r" U (\S+)", listing)
    assert imported
    assert [name for name in imported if not re.match(r"fp8d_|_?Py|.*@(GLIBC|GCC)_", name)] == []


def test_the_wheel_imports_with_no_other_package(site, tmp_path):
    program = "import fp8d_engine; print(fp8d_engine.__version__)"
    environment = {"PYTHONPATH": str(site)}
    version = run(sys.executable, "-S", "-c", program, cwd=tmp_path, env=environment)
    assert version.strip() == (ROOT / "VERSION").read_text().strip()


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_the_wheel_runs_beside_pytorch_and_grpc(site, order, assert_gives_the_servers_bits):
    modules = ["fp8d_engine", "numpy", "grpc", "google.protobuf.empty_pb2", "torch"]
    assert_gives_the_servers_bits(site, *modules[::order])


def test_the_build_folders_engine_runs_after_pytorch(assert_gives_the_servers_bits):
    assert_gives_the_servers_bits(BUILD / "python", "torch")


@pytest.fixture(scope="module")
def git_url(package_index, tmp_path_factory):
    """A repository of the working tree's files, committed or not."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("no git")
    copy = tmp_path_factory.mktemp("repository")
    run("git", "init", copy)
    git = ["git", f"--git-dir={copy}/.git", "-c", "user.name=test", "-c", "user.email=t@localhost"]
    run(*git, "add", ".", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "-m", "Test", cwd=ROOT)
    return f"git+{copy.as_uri()}#subdirectory=client/engine"


@pytest.fixture
def install_from_git(git_url, tmp_path):
    def install(*options, fails=False, **variables):
        # Of CUDA, this toolchain has nothing.
        environment = os.environ | {
            "PATH": f"{TOOLCHAIN}/bin:{os.environ['PATH']}",
            "PYTHONPATH": "",
            "CMAKE_PREFIX_PATH": str(TOOLCHAIN),
            "CXX": f"{TOOL_PREFIX}g++",
            "CUDACXX": str(tmp_path / "nvcc"),
        }
        command = [sys.executable, "-m", "pip", "install", "--target", tmp_path / "site", git_url]
        return run(*command, *options, fails=fails, env=environment | variables, cwd=tmp_path)

    return install


@pytest.mark.timeout(900)
def test_an_install_from_git_runs(install_from_git, tmp_path, assert_gives_the_servers_bits):
    # Without optimization, it compiles faster.
    install_from_git(WITHOUT_CUDA, "--config-settings=cmake.build-type=None")
    assert_gives_the_servers_bits(tmp_path / "site", "torch")


@pytest.mark.parametrize("variables", [{}, {"CXX": "absent-g++"}], ids=["nvcc", "g++"])
def test_a_missing_compiler_stops_the_install_and_says_what_to_install(
    install_from_git, tmp_path, variables
):
    output = install_from_git(fails=True, **variables)
    assert variables.get("CXX", str(tmp_path / "nvcc")) in output
    assert "CMake configuration failed" in output
    assert WITHOUT_CUDA in output
    assert not (tmp_path / "site").exists()

    advice = re.search(r"-c conda-forge (.*?)micromamba run", output, re.DOTALL)[1]
    pinned = re.findall(r"^  - (\S+)", (ROOT / "environment.yml").read_text(), re.MULTILINE)
    assert {"cuda-nvcc"} < set(re.findall(r"[^\s'\\]+", advice)) <= set(pinned)
