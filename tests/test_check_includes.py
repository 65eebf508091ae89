"""The lint that keeps each folder of C++ to the headers below it."""

import pytest

# A tarball of the tests has no sources to lint.
check_includes = pytest.importorskip("tools.check_includes")


@pytest.mark.parametrize(
    ("source", "include", "allowed"),
    [
        ("client/cpp/calls/a.cc", "client/cpp/calls/b.h", True),
        ("client/cpp/calls/a.cc", "client/cpp/tensors/b.h", True),
        ("client/cpp/tensors/a.cc", "fp8d/v1/service.pb.h", True),
        ("server/operations/a.cc", "core/b.h", True),
        ("client/cli/commands/a.cc", "server/server.h", True),
        ("client/cli/commands/a.cc", "server/rpc/b.h", False),
        ("client/cpp/tensors/a.cc", "client/cpp/calls/b.h", False),
        ("client/cpp/include/fp8d/a.h", "client/cpp/threads/b.h", False),
        ("kernels/cuda/a.cu", "kernels/cpu/b.h", False),
        ("kernels/a.h", "core/b.h", False),
        ("core/a.cc", "fp8d/v1/service.pb.h", False),
        ("server/memory/a.cc", "../rpc/b.h", False),
        ("server/rpc/a.cc", "fp8d/client.h", False),
        ("server/unlisted/a.cc", "core/b.h", False),
    ],
)
def test_includes_point_down(tmp_path, source, include, allowed):
    for name, text in (check_includes.locate(include), ""), (source, f'#include "{include}"\n'):
        if not name.startswith("../"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    named = [fault.partition(":")[0] for fault in check_includes.faults(tmp_path)]
    assert named == ([] if allowed else [source])
