"""The Python client of release 0.1.0, taken from the history, works with this server."""

import contextlib
import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest

import fp8d
import released_programs

RELEASE = "99af1e0"
TOKEN = "t" * 16


@pytest.fixture(scope="module")
def released_package(repo_root, tmp_path_factory):
    git = ["git", "-C", repo_root]
    lookup = [*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    if not shutil.which("git") or subprocess.run(lookup, capture_output=True).returncode:
        pytest.skip("this checkout lacks the release's commit")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE, "client/python"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "client" / "python"


@pytest.fixture
def home(replica, tmp_path):
    (tmp_path / "tokens").write_text(f"tester {TOKEN}\n")
    return replica(token_file=tmp_path / "tokens", credentials={"token": TOKEN})


@pytest.fixture
def start(released_package):
    """Starts one of `released_programs` with the released client."""
    with contextlib.ExitStack() as stack:

        def start(program, address, *arguments, token=TOKEN):
            command = [sys.executable, released_programs.__file__, program, address, token]
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            env = os.environ | {"PYTHONPATH": str(released_package)}
            process = subprocess.Popen([*command, *arguments], env=env, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def results_of(released_package):
    def results_of(process):
        output, errors = process.communicate("\n")
        assert process.returncode == 0, errors
        report = json.loads(output)
        assert report["package"].startswith(str(released_package))
        return report["results"]

    return results_of


@pytest.mark.parametrize("program", ["casts", "layers"])
@pytest.mark.parametrize("where", ["address", "unix_address"])
def test_it_gets_the_results_of_this_client(home, start, results_of, program, where):
    expected = getattr(released_programs, program)(home.server.client)
    assert results_of(start(program, getattr(home, where))) == expected


def test_it_goes_on_after_a_crash_with_a_store(home, start, results_of):
    expected = released_programs.layers(home.server.client)
    process = start("layers", home.address, "interrupt")
    assert process.stdout.readline() == "waiting\n"
    home.crash_and_restart()
    assert results_of(process) == expected


def test_its_pickles_load(home, start, results_of, tmp_path):
    names = results_of(start("values", home.address, tmp_path / "values"))
    values = pickle.loads((tmp_path / "values").read_bytes())
    assert [type(value) for value in values] == [getattr(fp8d, name) for name in names]
    assert values[0].dequantize().tolist() == [[1, -2], [4, 8]]


def test_its_whole_saved_model_loads_and_converts(home, start, results_of, tmp_path):
    torch = pytest.importorskip("torch")
    from fp8d.torch import NormMLP, convert
    from torch_testing import assert_near

    expected = torch.tensor(results_of(start("whole_model", home.address, tmp_path / "model")))
    model = torch.load(tmp_path / "model", weights_only=False)
    assert type(model[1]) is NormMLP
    torch.testing.assert_close(model(torch.eye(16)), expected)
    with home.server.client.session() as session:
        convert(model, session, filter=lambda *_: True, where="server")
        assert_near([model(torch.eye(16))], [expected])


def test_it_needs_the_token(home, start):
    _, errors = start("casts", home.address, token="x" * 16).communicate()
    assert fp8d.UnauthenticatedError.__name__ in errors


def test_its_torch_model_trains(home, start, results_of, tmp_path):
    losses = results_of(start("training", home.unix_address, tmp_path / "checkpoint"))
    with home.server.client.session() as session:
        parts = released_programs.tied_model(session, where="server")
        assert losses == pytest.approx(released_programs.train(parts, len(losses)), rel=0.01)
    assert losses[-1] < 0.9 * losses[0]
