"""The examples in docs/python.md, which assert their own results."""

import re

import pytest


def test_the_examples_run(server, repo_root):
    pytest.importorskip("torch")
    manual = (repo_root / "docs" / "python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    exec("\n".join(examples).replace("127.0.0.1:50051", server.address), {})
