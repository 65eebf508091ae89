"""Starts a server on loopback, soaks it, and prints what it holds after each round."""

import argparse
import contextlib
import tempfile
import warnings

from conftest import Server
from soak.rounds import soak


def print_rest(rest):
    cells = (
        f"{name.removesuffix('_bytes')} {value / 2**20:.1f} MiB"
        if name.endswith("_bytes")
        else f"{name} {value}"
        for name, value in rest.items()
    )
    print(", ".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(
        "./dev soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="as the server's flag, such as cuda:0")
    parser.add_argument("--seconds", type=float, default=600, help="of load, over all rounds")
    parser.add_argument("--clients", type=int, default=64, help="each has a thread")
    parser.add_argument("--rounds", type=int, default=12, help="at least 2")
    parser.add_argument("--seed", type=int, default=0, help="of the clients' choices")
    args = parser.parse_args()
    if args.rounds < 2 or args.clients < 1:
        parser.error("a soak needs at least 2 rounds and 1 client")

    # On a loaded machine, a session that is to be abandoned may expire while it maps its memory.
    warnings.filterwarnings("ignore", ".*expired after")
    with contextlib.ExitStack() as stack:
        server = Server(args.device, state_dir=stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(server.stop)
        try:
            counts = soak(server, args.clients, args.rounds, args.seconds, args.seed, print_rest)
        except Exception:
            print(f"The server logged, at the end:\n{server.log()[-4000:]}")
            raise
    assert server.process.returncode == 0, f"fp8d exited with {server.process.returncode}"
    print(", ".join(f"{name} {count}" for name, count in sorted(counts.items())))
    print("Every answer was right, and nothing grew.")


if __name__ == "__main__":
    main()
