"""The examples in the pages on using a server from Python, which assert their own results."""

import re

import pytest


@pytest.mark.parametrize("page", ["python.md", "sessions.md", "layers.md", "recovery.md"])
def test_the_examples_run(server, repo_root, page):
    pytest.importorskip("torch")
    manual = (repo_root / "docs" / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    exec("\n".join(examples).replace("127.0.0.1:50051", server.address), {})
