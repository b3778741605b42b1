"""The examples in the manual run as they are written, on the default model."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import HOST, run

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ("api.md", "dialects.md", "structured-output.md", "batch.md", "corpora.md", "receipts.md")
EXAMPLES = {
    f"{page}:{number}": found
    for page in PAGES
    for number, found in enumerate(
        re.findall(r"^```(python|sh)\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M), 1
    )
}


def test_every_kind_of_client_has_an_example():
    code = "".join(code for _, code in EXAMPLES.values())
    for use in (r"kvrelay\.Client\(", r"OpenAI\(", "^grpcurl ", "^curl ", "^kvrelay batch "):
        assert re.search(use, code, re.M), use


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(real_cluster, program, tmp_path, capsys, monkeypatch, name):
    language, code = EXAMPLES[name]
    code = code.replace("localhost:50051", real_cluster.target)
    code = code.replace("localhost:8000", f"{HOST}:{real_cluster.port}")
    monkeypatch.setenv("no_proxy", HOST)
    if language == "python":
        exec(code, {"__name__": "example"})
        output = capsys.readouterr().out
    else:
        for needed in {"grpcurl", "curl"} & set(code.split()):
            program(needed)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {"PATH": path, "KVRELAY_TARGET": real_cluster.target}
        done = run(code, command=("sh", "-ec"), env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        output = done.stdout
    assert output.strip()
    assert '"error":{' not in output
