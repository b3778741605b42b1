import pytest

import kvrelay
from common.cluster.settings import RouterSettings
from common.machine.errors import StartupError
from router_svc.api.tenants import Tenants
from router_svc.preprocess.caller import Tenant

KEYS = "# key tenant\n\nsk-a#1 acme\n  sk-b\tblüm admin  # theirs\nsk-a#1 acme\n"


def tenants_of(tmp_path, content, **settings):
    (path := tmp_path / "keys").write_bytes(content)
    return Tenants(RouterSettings(api_keys_file=str(path), **settings))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_keys_file_is_read_however_it_was_saved(tmp_path, encoding, ending):
    tenants = tenants_of(tmp_path, KEYS.replace("\n", ending).encode(encoding), api_key="own\n")
    assert tenants.identify("Bearer sk-a#1") == Tenant("acme")
    assert tenants.identify("bearer  sk-b", admin=True) == Tenant("blüm", is_admin=True)
    assert tenants.identify("Bearer own", admin=True).name == "default"
    with pytest.raises(kvrelay.PermissionDeniedError):
        tenants.identify("Bearer sk-a#1", admin=True)


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer sk-a", "Basic sk-b", "sk-b", "Bearer é"])
def test_anything_but_a_key_is_refused(tmp_path, header):
    with pytest.raises(kvrelay.AuthenticationError):
        tenants_of(tmp_path, KEYS.encode()).identify(header)


@pytest.mark.parametrize(
    "line", ["secret", "secret a b", "secreté a", "secret a/b", "first b", "first a admin"]
)
def test_bad_line_is_named_by_number_and_not_quoted(tmp_path, line):
    with pytest.raises(StartupError, match="line 2") as refusal:
        tenants_of(tmp_path, f"first a\n{line}".encode())
    assert line.split()[0] not in str(refusal.value).partition("line 2")[2]


def test_empty_keys_let_nobody_in(tmp_path):
    with pytest.raises(kvrelay.AuthenticationError):
        tenants_of(tmp_path, b"").identify("Bearer x")
    with pytest.raises(StartupError, match="--api-key"):
        Tenants(RouterSettings(api_key=""))


def test_no_salt_passes_for_another_tenants():
    pairs = [("a", b"b"), ("ab", b""), ("", b"ab"), ("", "\xffa\xffb".encode()), ("a", b"")]
    assert len({Tenant(name).salted(salt) for name, salt in pairs}) == len(pairs)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        *((line, "heading") for line in ("KEY TENANT", "api_key team admin", "Tenant Key")),
        *((line, "heading") for line in ("API keys", "--- ---", "- sk-2")),
        *((line, "separator") for line in ("sk-2, search", "sk-2; search", "sk-2: search")),
        *((line, "quotes") for line in ('"sk-2" support', "'sk-2' support", "sk-2,ops admin")),
    ],
)
def test_a_tables_heading_or_punctuation_never_becomes_a_key(tmp_path, line, why):
    with pytest.raises(StartupError, match=f"line 1 .*{why}"):
        tenants_of(tmp_path, f"{line}\nsk-1 search".encode())


@pytest.mark.parametrize("key", ["c2VjcmV0+/==", "a,b:c'd", "key-1", "secret"])
def test_a_key_may_have_punctuation_inside_it(tmp_path, key):
    assert tenants_of(tmp_path, f"{key} acme".encode()).identify(f"Bearer {key}") == Tenant("acme")
