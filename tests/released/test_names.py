"""What a release made public is still there. test_upgrade.py has the routes and the metrics."""

import shutil
from pathlib import Path

import kvrelay
from tests.cluster.harness import run
from tests.released import names

ROOT = Path(__file__).parents[2]


def test_sdk_takes_every_released_call(release):
    assert not names.broken(names.recorded(release, "sdk"), names.sdk_names())


def test_sdk_may_gain_an_option_but_not_lose_or_demand_one(release, monkeypatch):
    def broken_by(drain):
        monkeypatch.setattr(kvrelay.Client, "drain", drain)
        return names.broken(names.recorded(release, "sdk"), names.sdk_names())

    subject = "kvrelay.Client.drain"
    assert not broken_by(lambda self, worker, *, timeout=None, wait=False: None)
    assert f"gone: {subject}: takes timeout=" in broken_by(lambda self, worker: None)
    demanding = broken_by(lambda self, worker, *, timeout=None, wait: None)
    assert demanding == [f"new: {subject}: requires wait"]


def test_command_line_takes_every_released_flag(release):
    released, command = names.recorded(release, "commands"), names.command_line()
    assert not names.broken(released, names.command_names(command))

    serve = command.commands["serve"]
    serve.params = [own for own in serve.params if "--isa" not in own.opts]
    broken = names.broken(released, names.command_names(command))
    assert "gone: kvrelay serve: takes --isa VALUE" in broken


def test_chart_takes_every_released_value(release, program):
    program("helm")
    released, schema = names.recorded(release, "helm"), names.chart_schema()
    assert not names.broken(released, names.helm_names(release, schema))

    del schema["properties"]["extraVolumes"]
    broken = names.broken(released, names.helm_names(release, schema))
    assert broken == ["gone: Values.extraVolumes: takes type array"]


def test_check_of_the_protos_refuses_a_renamed_field(tmp_path, program):
    """`make lint` runs the check itself."""
    program("buf")
    for folder in ("protos", "scripts", "tests/released"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    proto = tmp_path / "protos" / "kvrelay" / "v1" / "inference.proto"
    proto.write_text(proto.read_text().replace("system_fingerprint =", "fingerprint ="))
    done = run(command=[tmp_path / "scripts" / "check-protos"])
    assert done.returncode != 0
    assert 'changed name from "system_fingerprint" to "fingerprint"' in done.stdout
