"""A real server process for the tests of fp8ctl and of the package."""

import contextlib
import os
import re
import subprocess


@contextlib.contextmanager
def serving(*flags, bin_dir=None, env=None):
    """Runs fp8d on loopback and yields its address."""
    binary = os.path.join(bin_dir or os.environ["FP8D_BIN_DIR"], "fp8d")
    command = [binary, "--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            ready = re.match(r"fp8d ready: listen=(\S+)", process.stdout.readline())
            assert ready, "fp8d ended before it was ready"
            yield ready[1]
        finally:
            process.kill()
