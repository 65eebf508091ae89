"""Checks that each folder of C++ includes only its own headers and those of folders below it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# The folders of each part, from the top. Those in one string are side by side, and do not use each
# other.
FOLDERS = {
    "client/cli": [".", "commands", "output", "convert profile", "checkpoint", "files", "text"],
    "client/cpp": ["calls", "recovery", "transport", "tensors", "threads", "include/fp8d"],
    "client/engine": ["."],
    "server": [
        *(".", "rpc", "scheduling", "operations", "sessions", "store memory"),
        *("messages", "metrics", "base"),
    ],
    "core": ["."],
    "kernels": ["cpu cuda", "."],
}

# What a part may include of the others: whole folders, or single headers.
USES = {
    "client/cli": ("client/cpp/", "server/server.h", "kernels/numerics.h"),
    "client/cpp": ("proto/",),
    "client/engine": ("core/", "kernels/"),
    "server": ("core/", "kernels/", "proto/"),
    "core": ("kernels/",),
    "kernels": (),
}

PLACES = {
    Path(part, folder): (part, depth)
    for part, rows in FOLDERS.items()
    for depth, row in enumerate(rows)
    for folder in row.split()
}


def locate(include: str) -> str:
    """The header's path from the root, where it is found through another include directory."""
    if include.startswith("fp8d/v1/"):
        return f"proto/{include}"
    return f"client/cpp/include/{include}" if include.startswith("fp8d/") else include


def may_include(folder: Path, header: str) -> bool:
    part, depth = PLACES[folder]
    target = Path(header).parent
    if target == folder or header.startswith(USES[part]):
        return True
    return target in PLACES and PLACES[target][0] == part and PLACES[target][1] > depth


def faults(root: Path) -> Iterator[str]:
    for top in ("client", "server", "core", "kernels"):
        for file in sorted((root / top).rglob("*")):
            if file.suffix not in (".h", ".cc", ".cu", ".cuh"):
                continue
            source = file.relative_to(root)
            if source.parent not in PLACES:
                yield f"{source}: add its folder to FOLDERS in tools/check_includes.py"
                continue
            for include in re.findall(r'^\s*#\s*include ["<](.+?)[">]', file.read_text(), re.M):
                header = locate(include)
                ours = header.startswith(("proto/", "../")) or (root / header).is_file()
                if ours and not may_include(source.parent, header):
                    yield f"{source}: includes {include}, which is not below {source.parent}/"


def main() -> int:
    found = list(faults(ROOT))
    for fault in found:
        print(fault)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
