"""TLS, tokens, and the ownership of sessions."""

import contextlib
import itertools
import json
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import fp8d
import raw
from cluster import Cutter, meanwhile
from fp8d.v1 import service_pb2

ALICE, BOB = "alice-" + "a" * 16, "bob-" + "b" * 16
LARGE = np.ones((2048, 1024), np.float32)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Two authorities, and NAME.pem and NAME.key for each of their subjects."""
    if not shutil.which("openssl"):
        pytest.skip("no openssl")
    folder = tmp_path_factory.mktemp("pki")

    def make(name, authority=None, names=None):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -out {name}.pem -keyout {name}.key"
        if authority:
            command += f" -CA {authority}.pem -CAkey {authority}.key"
            command += f" -addext subjectAltName={names or f'DNS:{name}'}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)

    for authority in ("ca", "other_ca"):
        make(authority)
        make(f"{authority}_server", authority, "IP:127.0.0.1,DNS:fp8d.test")
    for name, authority in [("alice", "ca"), ("bob", "ca"), ("stranger", "other_ca")]:
        make(name, authority)
    return folder


def tls_flags(pki):
    return {"tls_cert_file": pki / "ca_server.pem", "tls_key_file": pki / "ca_server.key"}


def tls_of(pki, name):
    return fp8d.Tls(pki / "ca.pem", pki / f"{name}.pem", pki / f"{name}.key")


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(f"\ufeff# Trainers.\r\nalice {ALICE}\r\n\r\nbob\t{BOB}".encode())
    return path


def is_revoked(client):
    try:
        return not client.info()
    except fp8d.UnauthenticatedError:
        return True


def assert_private(owner, other):
    with owner.session() as session:
        assert session.quantize(LARGE, delayed="x").scale == 448
        assert [s.id for s in owner.sessions()] == [session.id]
        assert other.sessions() == []
        with pytest.raises(fp8d.NotFoundError):
            other.attach(session.id)


def test_every_method_needs_a_token_and_keeps_to_its_owners_sessions(start_server, tokens):
    server = start_server(token_file=tokens, credentials={"token": ALICE + "\n"})
    session = server.client.session()
    for method in service_pb2.DESCRIPTOR.services_by_name["Fp8Service"].methods:
        call, request = getattr(server.stub, method.name), method.input_type._concrete_class()
        for metadata in ([], [("authorization", "Bearer " + BOB[:-1])], [("authorization", BOB)]):
            with raw.refused("UNAUTHENTICATED", "token"):
                call(request, metadata=metadata)
        if hasattr(request, "session_id"):
            request.session_id = session.id
            with raw.refused("NOT_FOUND", "not on this server"):
                call(request, metadata=[("authorization", "Bearer " + BOB)])
    session.close()
    with server.connect(token=ALICE) as alice, server.connect(token=BOB) as bob:
        assert_private(alice, bob)
    assert not re.search(f"{ALICE}|{BOB[:-1]}", server.log())


def test_a_token_file_that_is_being_rewritten_locks_nobody_out(start_server, tokens):
    server = start_server(token_file=tokens, credentials={"token": ALICE})
    tokens.write_text("")
    assert raw.eventually(lambda: server.client.info() and "is empty" in server.log())
    assert server.client.sessions() == []


def test_tokens_are_reloaded_and_owners_are_stored(start_server, tokens, tmp_path):
    flags = {"token_file": tokens, "state_dir": tmp_path / "state"}
    server = start_server(**flags, credentials={"token": ALICE})
    session = server.client.session()
    tokens.write_text(f"alice new-{ALICE}\nbob {BOB}\n")
    assert raw.eventually(lambda: is_revoked(server.client))
    server.stop()
    server = start_server(**flags, credentials={"token": BOB})
    assert server.client.sessions() == []
    with server.connect(token=f"new-{ALICE}") as alice:
        assert alice.attach(session.id).step() == 1


def test_mutual_tls(start_server, pki):
    credentials = {"tls": tls_of(pki, "alice")}
    server = start_server(
        **tls_flags(pki), tls_client_ca_file=pki / "ca.pem", credentials=credentials
    )
    with fp8d.connect(server.address, tls=tls_of(pki, "bob")) as bob, server.connect() as local:
        assert_private(server.client, bob)
        assert_private(local, server.client)
    for tls in (None, fp8d.Tls(pki / "ca.pem"), tls_of(pki, "stranger")):
        with pytest.raises(fp8d.UnavailableError):
            fp8d.connect(server.address, tls=tls)


def test_a_replica_is_checked_against_the_name_that_was_given(start_server, pki, monkeypatch):
    def look_up(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    tls = fp8d.Tls(pki / "ca.pem")
    server = start_server(**tls_flags(pki), credentials={"tls": tls})
    port = server.address.partition(":")[2]
    monkeypatch.setattr("fp8d._transport.addresses.socket.getaddrinfo", look_up)
    monkeypatch.setenv("no_proxy", "*")
    with fp8d.connect(f"fp8d.test:{port}", tls=tls) as client:
        assert client.address == server.address
        assert client.quantize(LARGE).scale == 448
    with pytest.raises(fp8d.UnavailableError):
        fp8d.connect(f"other.test:{port}", tls=tls)


def test_certificates_are_reloaded(start_server, pki, tmp_path):
    for name, source in [("old", "ca_server"), ("new", "other_ca_server")]:
        (tmp_path / name).mkdir()
        for suffix in ("pem", "key"):
            shutil.copy(pki / f"{source}.{suffix}", tmp_path / name / suffix)
    current = tmp_path / "current"
    current.symlink_to("old")
    flags = {"tls_cert_file": current / "pem", "tls_key_file": current / "key"}
    server = start_server(**flags, credentials={"tls": fp8d.Tls(pki / "ca.pem")})

    def has_new_certificate():
        try:
            fp8d.connect(server.address, tls=fp8d.Tls(pki / "other_ca.pem")).close()
        except fp8d.UnavailableError:
            return False
        return True

    assert not has_new_certificate()
    (tmp_path / "next").symlink_to("new")  # As Kubernetes replaces a secret's files.
    (tmp_path / "next").replace(current)
    assert raw.eventually(has_new_certificate)
    assert server.client.info().version


def replace(path, contents):
    path.with_suffix(".new").write_bytes(contents)
    path.with_suffix(".new").replace(path)


@pytest.fixture
def tls_files(pki, tmp_path):
    names = {"tls_cert_file": "ca_server.pem", "tls_key_file": "ca_server.key"}
    names["tls_client_ca_file"] = "ca.pem"
    return {flag: Path(shutil.copy(pki / name, tmp_path)) for flag, name in names.items()}


def bad_tls_files(pki):
    """Rounds of (flag, contents, cause). The pair and the authorities are read apart."""
    chain, key, ca = ((pki / n).read_bytes() for n in ("ca_server.pem", "ca_server.key", "ca.pem"))
    return [
        [("tls_cert_file", b"", "no whole certificate"), ("tls_client_ca_file", b"", "no whole")],
        [("tls_key_file", b"", "no whole"), ("tls_client_ca_file", ca + ca[:200], "cut short")],
        [("tls_cert_file", chain + ca[:12], "cut short")],
        [("tls_key_file", (pki / "bob.key").read_bytes(), "not the key")],
        [("tls_key_file", key[:-40], "no whole")],
        [("tls_cert_file", chain.decode().encode("utf-16"), "UTF-16")],
        [("tls_cert_file", chain.replace(b" CERTIFICATE", b" TRUSTED CERTIFICATE"), "no whole")],
    ]


def test_bad_tls_files_leave_the_last_good_ones(start_server, pki, tls_files):
    alice = tls_of(pki, "alice")
    server = start_server(**tls_files, credentials={"tls": alice})
    good = {flag: path.read_bytes() for flag, path in tls_files.items()}
    for faults in bad_tls_files(pki):
        start = len(server.log())
        for flag, contents in (good | {flag: bad for flag, bad, _ in faults}).items():
            replace(tls_files[flag], contents)
        for flag, _, cause in faults:
            line = re.compile(f"keeping the last .*: --{flag} .*{cause}")
            assert raw.eventually(lambda line=line, start=start: line.search(server.log(), start))
        with fp8d.connect(server.address, tls=alice) as client:
            assert client.sessions() == []
    replace(tls_files["tls_client_ca_file"], (pki / "other_ca.pem").read_bytes())
    assert raw.eventually(lambda: "new authorities" in server.log())
    fp8d.connect(server.address, tls=tls_of(pki, "stranger")).close()


def test_a_new_key_that_would_lock_clients_out_is_not_taken(start_server, pki, tmp_path):
    both, new, tls = tmp_path / "both.pem", tmp_path / "new.pem", fp8d.Tls(pki / "ca.pem")
    both.write_bytes(b"".join((pki / f"ca_server.{end}").read_bytes() for end in ("pem", "key")))
    server = start_server(tls_cert_file=both, tls_key_file=both, credentials={"tls": tls})
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=new"]
    new.write_bytes(subprocess.check_output([*command, "-keyout", "-"], stderr=subprocess.DEVNULL))
    new.replace(both)
    assert raw.eventually(lambda: "would lock out Python clients" in server.log())
    with fp8d.connect(server.address, tls=tls) as client:
        assert client.sessions() == []


def test_bad_tls_files_are_refused_at_the_start(bin_dir, pki, tls_files, tmp_path):
    for flag, contents, cause in itertools.chain(*bad_tls_files(pki)):
        (tmp_path / "bad").write_bytes(contents)
        flags = [
            f"--{name}={path}" for name, path in (tls_files | {flag: tmp_path / "bad"}).items()
        ]
        command = [bin_dir / "fp8d", "--listen=127.0.0.1:0", "--metrics_listen=", *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=20)
        assert result.returncode == 1
        assert re.search(f"--{flag} .*{cause}", result.stderr)


def test_one_file_from_windows_with_the_chain_and_the_key(start_server, pki, tmp_path):
    text = "".join(
        (pki / name).read_text() for name in ("ca_server.pem", "ca.pem", "ca_server.key")
    )
    both = tmp_path / "both.pem"
    both.write_text(text, encoding="utf-8-sig", newline="\r\n")
    tls = fp8d.Tls(pki / "ca.pem")
    server = start_server(tls_cert_file=both, tls_key_file=both, credentials={"tls": tls})
    assert server.client.sessions() == []


def test_a_token_file_with_cr_line_ends_and_blanks(start_server, tokens):
    tokens.write_bytes(f"# Trainers.\r alice {ALICE} \t\r\ufeffalice {BOB}\r".encode())
    server = start_server(token_file=tokens, credentials={"token": ALICE})
    with server.client.session() as session, server.connect(token=BOB) as same:
        assert [s.id for s in same.sessions()] == [session.id]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (f"alice {ALICE}\r\n".encode("utf-16"), "UTF-16"),
        (f"# Trainers.\nalice {ALICE}\n".encode("utf-16-be"), "UTF-16"),
        (f"#\ralice {ALICE}\u00a0".encode(), "line 2: its token has a character"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
    ],
)
def test_token_files_that_would_admit_nobody(bin_dir, tokens, contents, cause):
    tokens.write_bytes(contents)
    command = [
        bin_dir / "fp8d",
        "--listen=127.0.0.1:0",
        "--metrics_listen=",
        f"--token_file={tokens}",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert result.returncode == 1
    assert cause in result.stderr
    assert ALICE not in result.stderr


def test_probes_and_fp8ctl_with_tls_and_tokens_on(start_server, pki, tokens, bin_dir, tmp_path):
    server = start_server(
        **tls_flags(pki),
        tls_client_ca_file=pki / "ca.pem",
        token_file=tokens,
        health_listen="127.0.0.1:0",
        credentials={"tls": tls_of(pki, "alice"), "token": ALICE},
    )
    address = re.search(r"health=(\S+)", server.ready_line)[1]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
        with raw.refused("UNIMPLEMENTED"):
            channel.unary_unary("/fp8d.v1.Fp8Service/ListSessions")(b"")

    np.save(tmp_path / "x.npy", LARGE)
    (tmp_path / "token").write_text(BOB + "\n")
    command = [bin_dir / "fp8ctl", f"--server={server.address}", f"--tls-ca-file={pki}/ca.pem"]
    command += [f"--tls-cert-file={pki}/bob.pem", f"--tls-key-file={pki}/bob.key"]
    command += ["quantize", tmp_path / "x.npy", tmp_path / "x.safetensors"]
    assert "bearer token" in subprocess.run(command, capture_output=True, text=True).stderr
    subprocess.run([*command, f"--token-file={tmp_path}/token"], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--listen=0.0.0.0:0", "--allow_unauthenticated"),
        ("--listen=127.0.0.1.example:0", "--allow_unauthenticated"),
        ("--tls_cert_file=ca_server.pem", "--tls_key_file"),
        ("--tls_cert_file=ca_server.pem --tls_key_file=bob.key", "TLS files"),
        ("--tls_cert_file=none --tls_key_file=bob.key", "cannot be read"),
        ("--token_file=none", "cannot be read"),
        ("--token_file=bob.key", "line 1"),
    ],
)
def test_unsafe_or_broken_settings_are_refused(bin_dir, pki, flags, cause):
    command = [bin_dir / "fp8d", "--listen=127.0.0.1:0", "--metrics_listen=", *flags.split()]
    result = subprocess.run(command, cwd=pki, capture_output=True, text=True, timeout=20)
    assert result.returncode == 1
    assert cause in result.stderr
    assert "PRIVATE" not in result.stderr


def test_logs_as_json(start_server):
    server = start_server(log_format="json")
    server.client.session(lease=0.1, keep_alive=False, label='a "b"\n')
    assert raw.eventually(lambda: "expired" in server.log())
    entries = [json.loads(line) for line in server.log().splitlines()]
    assert entries[-1]["severity"] == "INFO"
    assert r'"a \"b\"\n" expired' in entries[-1]["message"]


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_a_client_reads_its_rotated_files_again(
    start_server, pki, tokens, tmp_path, holder, language
):
    def rotate(authority, name):
        for file, source in [
            ("ca", f"{authority}.pem"),
            ("cert", f"{name}.pem"),
            ("key", f"{name}.key"),
        ]:
            shutil.copy(pki / source, tmp_path / file)

    def start(authority, token):
        return start_server(
            tls_cert_file=pki / f"{authority}_server.pem",
            tls_key_file=pki / f"{authority}_server.key",
            tls_client_ca_file=pki / f"{authority}.pem",
            token_file=tokens,
            state_dir=tmp_path / "state",
            credentials={"tls": fp8d.Tls(*files), "token": token},
        )

    files, token_file = [tmp_path / name for name in ("ca", "cert", "key")], tmp_path / "token"
    rotate("ca", "alice")
    token_file.write_text(ALICE + "\n")
    server = start("ca", ALICE)
    with contextlib.closing(Cutter(lambda: server.address)) as relay:
        own = holder(language, relay.address, token_file, *files)
        own.open()
        tokens.write_text(f"alice new-{ALICE}\n")
        assert raw.eventually(lambda: is_revoked(server.client))
        # The client's file follows the server's, and is empty on the way.
        token_file.write_text("")
        with meanwhile(lambda: (time.sleep(0.2), token_file.write_text(f"new-{ALICE}"))):
            assert own.do("step") == (1,)
        server.stop()
        rotate("other_ca", "stranger")
        server = start("other_ca", f"new-{ALICE}")
        assert own.do("step") == (2,)


def test_a_bad_token_file_is_named_at_once(start_server, tokens, tmp_path):
    server, path = start_server(token_file=tokens, credentials={"token": ALICE}), tmp_path / "token"
    with pytest.raises(fp8d.InvalidArgumentError, match=r"the token file .*token cannot be used"):
        server.connect(token_file=path)
    path.write_text("unknown")
    with pytest.raises(fp8d.UnauthenticatedError):
        server.connect(token_file=path)
    with pytest.raises(fp8d.InvalidArgumentError, match="not both"):
        server.connect(token_file=path, token=ALICE)


def test_both_clients_share_memory_with_a_server_that_has_tokens(
    start_server, tokens, bin_dir, tmp_path
):
    server = start_server(token_file=tokens, credentials={"token": ALICE})
    (token := tmp_path / "token").write_text(ALICE)
    with server.connect(token_file=token, transport="shared_memory") as client:
        assert client.quantize(LARGE).scale == 448
    np.save(tmp_path / "x.npy", LARGE)
    command = [bin_dir / "fp8ctl", f"--server={server.unix_address}", f"--token-file={token}"]
    command += [
        "--transport=shared_memory",
        "quantize",
        tmp_path / "x.npy",
        tmp_path / "x.safetensors",
    ]
    subprocess.run(command, check=True, capture_output=True)
