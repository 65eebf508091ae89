"""Ctrl-C and fork, in a process of their own."""

import signal
import subprocess
import sys
import time
from subprocess import PIPE

# With NumPy, since the core client handles both and starts far sooner than PyTorch.
PROLOGUE = """
import os, signal, sys
import numpy as np
import fp8d

signal.signal(signal.SIGINT, signal.default_int_handler)
client = fp8d.connect(sys.argv[1])
session = client.session()
x = np.ones((256, 256), np.float32)
layer = session.linear("fc", x)
y = layer.forward(x)
"""


def test_ctrl_c_interrupts_a_call_and_the_next_one_works(start_server):
    server = start_server()
    program = """
print("ready", flush=True)
input()
try:
    print("calling", flush=True)
    layer.forward(2 * x)
except KeyboardInterrupt:
    print("interrupted", flush=True)
print(np.array_equal(layer.forward(x), y))
"""
    command = [sys.executable, "-c", PROLOGUE + program, server.unix_address]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        with server.paused():
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "calling\n"
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n"
        assert process.stdout.readline() == "True\n"


def test_a_forked_child_is_told_why_and_harms_nothing(shared_server):
    program = """
if os.fork() == 0:
    for call in (lambda: layer.forward(2 * x), session.step, lambda: session.empty(4)):
        try:
            call()
        except fp8d.ClosedError as error:
            print("after a fork" in str(error), flush=True)
    session.close()
    client.close()
    os._exit(0)
print(os.wait()[1], np.array_equal(layer.forward(x), y), session.step())
session.close()
"""
    command = [sys.executable, "-c", PROLOGUE + program, shared_server("cpu").unix_address]
    output = subprocess.check_output(command, text=True, timeout=60)
    assert output.splitlines() == ["True", "True", "True", "0 True 1"]
