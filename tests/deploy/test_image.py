"""Builds the Dockerfile for each variant in FP8D_IMAGES, and runs the result with no engine.

This needs root, buildah, bubblewrap, debootstrap and micromamba, and pulls no image: a bootstrapped
Debian stands in for both bases. The images stay in .toolchain/images.
"""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

import fp8d
from programs import ROOT, eventually, main_job, needs_tools, pod_of, render, run

VARIANTS = os.environ.get("FP8D_IMAGES", "").split()
STORAGE = ROOT / ".toolchain" / "images"
AUTHORITIES = "etc/ssl/certs/ca-certificates.crt"
USER = 65532

pytestmark = [needs_tools, pytest.mark.timeout(7200)]


def buildah(*arguments):
    return run("buildah", f"--root={STORAGE}", *arguments, env=None, timeout=7200).strip()


class Image:
    """Runs as the image's user, on its read-only root, with a network that has only loopback."""

    def __init__(self, name, root):
        self.name, self.root = name, Path(root)
        self.config = json.loads(buildah("inspect", "--type=image", name))["Docker"]["config"]
        assert self.config["User"] == f"{USER}:{USER}"

    def as_user(self, *command):
        ids = [f"--reuid={USER}", f"--regid={USER}", "--clear-groups", "--inh-caps=-all"]
        return ["setpriv", *ids, "--no-new-privs", "env", "-i", *self.config["Env"], *command]

    @contextlib.contextmanager
    def start(self, command, volumes):
        """Once its health check passes, yields a function that runs a command inside it."""
        sandbox = ["bwrap", "--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        sandbox += ["--unshare-pid", "--unshare-ipc", "--unshare-net", "--as-pid-1"]
        sandbox += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        for inside, outside in volumes.items():
            sandbox += ["--bind", outside, inside]
        read, write = os.pipe()
        sandbox += ["--info-fd", str(write), *self.as_user(*command)]
        with subprocess.Popen(sandbox, pass_fds=[write]) as process, open(read) as info:
            os.close(write)
            pid = json.load(info)["child-pid"]

            def execute(*command, **options):
                enter = ["nsenter", f"--target={pid}", "--mount", "--net", "--pid", "--root"]
                return run(*enter, *self.as_user(*command), **options)

            try:
                eventually(lambda: execute(*self.config["Healthcheck"]["Test"][1:]))
                yield execute
            finally:
                os.kill(pid, signal.SIGTERM)
        assert process.returncode == 0


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    if "build-base" not in buildah("images"):
        root = tmp_path_factory.mktemp("debian")

        def keep(name):
            container = buildah("from", "scratch")
            buildah("add", container, root, "/")
            # ccache hashes the locale, and the build should find this checkout's objects.
            buildah("config", f"--env=LANG={os.environ.get('LANG', 'C')}", container)
            buildah("commit", "--rm", container, name)

        run("debootstrap", "--variant=minbase", "bookworm", root, env=None, timeout=1800)
        shutil.rmtree(root / "var/cache/apt")
        root.chmod(0o755)
        keep("run-base")
        shutil.copy(shutil.which("micromamba"), root / "usr/bin")
        (root / AUTHORITIES).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{AUTHORITIES}", root / AUTHORITIES)
        keep("build-base")
    return [f"--build-arg={kind.upper()}_BASE=localhost/{kind}-base" for kind in ("build", "run")]


@pytest.fixture(scope="module", params=VARIANTS)
def image(request, bases):
    name = f"localhost/fp8d:{request.param}"
    cache = [f"--volume={os.environ['CCACHE_DIR']}:/ccache", "--build-arg=CCACHE_DIR=/ccache"]
    # The OCI format has no health check.
    options = ["--format=docker", "--pull-never", "--isolation=chroot", f"--tag={name}", *cache]
    buildah("build", *options, *bases, f"--build-arg=VARIANT={request.param}", ROOT)
    container = buildah("from", "--pull-never", name)
    yield Image(name, buildah("mount", container))
    buildah("rm", container)


@pytest.fixture
def volumes(image):
    """Empty, with the owners of the folders that they cover."""
    with contextlib.ExitStack() as stack:
        made = {}
        for inside in ("/var/lib/fp8d", "/run/fp8d"):
            made[inside] = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            covered = (image.root / inside[1:]).stat()
            os.chown(made[inside], covered.st_uid, covered.st_gid)
        yield made


def test_it_has_cublas_only_for_cuda(image):
    assert (image.root / "opt/fp8d/lib/libcublasLt.so.13").exists() == image.name.endswith("cuda")


def test_the_main_job_outlasts_a_restart(image, volumes):
    command = [*image.config["Entrypoint"], "--listen=unix:/run/fp8d/socket"]
    address = f"unix:{volumes['/run/fp8d']}/socket"
    with image.start(command, volumes), fp8d.connect(address, transport="shared_memory") as client:
        session_id = main_job(client)
    with image.start(command, volumes), fp8d.connect(address) as client:
        assert len(client.attach(session_id).slot("x").history) == 1


def test_it_runs_the_charts_container_but_not_open_to_all(image, volumes, tmp_path):
    objects = render("--set=gpus=0")
    [spec] = pod_of(objects["StatefulSet"])["containers"]
    (tmp_path / "tokens").mkdir()
    for key, value in objects["Secret"]["data"].items():
        (tmp_path / "tokens" / key).write_bytes(base64.b64decode(value))
    (image.root / "etc/fp8d/tokens").mkdir(parents=True)
    volumes |= {"/etc/fp8d/tokens": tmp_path / "tokens"}

    with image.start(spec["command"] + spec["args"], volumes) as execute:
        profile = ["fp8ctl", "profile", "--model=linear", "--server=127.0.0.1:50051"]
        assert "token" in execute(*profile, fails=True)
        assert "matmul" in execute(*profile, "--token-file=/etc/fp8d/tokens/token")
        assert "--token_file" in execute(*image.config["Entrypoint"], fails=True)
        assert "Read-only" in execute("touch", "/tmp/file", fails=True)
