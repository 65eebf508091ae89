"""The C++ client connects to a name's IP addresses, and checks certificates against the name."""

import shutil
import subprocess

import numpy as np
import pytest

import fp8d


@pytest.mark.skipif(not shutil.which("openssl"), reason="no openssl")
def test_every_connection_checks_the_name_that_was_given(start_server, bin_dir, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    make += " -subj /CN=server -addext subjectAltName=DNS:localhost"
    subprocess.run([*make.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    server = start_server(
        listen="localhost:0",
        tls_cert_file=cert,
        tls_key_file=key,
        credentials={"tls": fp8d.Tls(cert)},
    )

    def fp8ctl(address, *args):
        command = [bin_dir / "fp8ctl", f"--server={address}", f"--tls-ca-file={cert}", *args]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    # Large enough for chunks over further connections.
    np.save(tmp_path / "x.npy", np.ones((4096, 1024), np.float32))
    result = fp8ctl(server.address, "quantize", tmp_path / "x.npy", tmp_path / "x.safetensors")
    assert result.returncode == 0, result.stderr
    by_number = fp8ctl(server.address.replace("localhost", "127.0.0.1"), "info")
    assert "no fp8d server answers" in by_number.stderr
