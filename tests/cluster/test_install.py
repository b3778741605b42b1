"""Installs outside the checkout. Large dependencies are borrowed from this environment."""

import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from tests.cluster.harness import SAMPLED, bits, run, tokens

ROOT = Path(__file__).parents[2]

# The vector kernels take most of a build's time, and the portable ones give the same bits.
PORTABLE = {"CMAKE_ARGS": "-DHAS_AVX2=OFF -DHAS_AVX512=OFF -DHAS_AVX512_BF16=OFF -DHAS_NEON=OFF"}

pytestmark = pytest.mark.timeout(900)


def succeed(*command, **options):
    result = run(command=[str(word) for word in command], timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory, program):
    """The working tree as it is now, committed to a repository of its own."""
    git, copy = program("git"), tmp_path_factory.mktemp("source")
    listing = succeed(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        succeed(git, *step, cwd=copy)
    return copy


class Environment:
    def __init__(self, folder):
        succeed(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.kvrelay = [folder / "bin" / "kvrelay"]

    def evaluate(self, code):
        return succeed(self.python, "-c", code, cwd=self.folder).strip()

    def install(self, *arguments, env=None):
        succeed(
            sys.executable, "-m", "pip", "--python", self.python, "install", *arguments, env=env
        )

    def install_server(self, source, env=None):
        self.install("--no-deps", source, env=env)
        own = Path(self.evaluate("import sysconfig; print(sysconfig.get_path('purelib'))"))
        # The .pth files of a folder added in this way are not run, so the editable install is not.
        (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        for package in ("kvrelay", "common", "router_svc", "kvrelay_cli"):
            origin = self.evaluate(f"import {package}; print({package}.__file__)")
            assert Path(origin).is_relative_to(own)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


def assert_serves_as_the_checkout_does(installed, cluster):
    prompt = tokens(200)
    reply = installed.client.generate(prompt, **SAMPLED)
    assert (reply.reproducible, reply.trace.pulled_tokens) == (True, 192)
    expected = cluster.client.generate(prompt, **SAMPLED)
    assert reply.system_fingerprint == expected.system_fingerprint, "is .venv's build out of date?"
    assert bits(reply) == bits(expected)
    installed.assert_untroubled()


@pytest.mark.slow
def test_wheel_serves(repository, environment, launch, cluster, tmp_path):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    environment.install_server(wheel)
    assert_serves_as_the_checkout_does(launch.serve(command=environment.kvrelay), cluster)


@pytest.mark.slow
def test_install_from_a_git_url_serves(repository, environment, launch, cluster):
    environment.install_server(f"git+{repository.as_uri()}", env=PORTABLE)
    assert_serves_as_the_checkout_does(launch.serve(command=environment.kvrelay), cluster)


@pytest.mark.slow
def test_install_without_a_compiler_serves_on_torch_and_says_so(repository, environment, launch):
    environment.install_server(repository, env={"CXX": shutil.which("false")})
    installed = launch.serve(command=environment.kvrelay)
    reply = installed.client.generate(tokens(200), **SAMPLED)
    assert (reply.reproducible, reply.trace.pulled_tokens) == (False, 192)
    assert installed.worker("decode")["backend"] == "torch"
    assert "running on torch ops" in installed.process.log
    installed.assert_untroubled()


def sdk_floors():
    project = tomllib.loads((ROOT / "sdk" / "pyproject.toml").read_text())["project"]
    return [own.partition(",")[0].replace(">=", "==") for own in project["dependencies"]]


_OLD_WHEELS = pytest.mark.skipif(sys.version_info >= (3, 14), reason="old grpcio has no wheel")


@pytest.mark.parametrize(
    "beside",
    [
        pytest.param(sdk_floors(), id="floors", marks=_OLD_WHEELS),
        pytest.param(
            ["protobuf==6.*", "grpcio==1.71.*"], id="between", marks=[_OLD_WHEELS, pytest.mark.slow]
        ),
        pytest.param([], id="newest", marks=pytest.mark.slow),
    ],
)
def test_sdk_installs_and_works_alone(repository, environment, cluster, beside):
    environment.install(repository / "sdk", *beside)
    found = "[name for name in ('torch', 'numpy', 'common') if importlib.util.find_spec(name)]"
    assert environment.evaluate(f"import importlib.util; print({found})") == "[]"
    tour = ("-P", "-W", "error", Path(__file__).with_name("sdk_tour.py"), cluster.target)
    assert succeed(environment.python, *tour) == succeed(sys.executable, *tour)
