import pytest

from baton_connector.settings import read_settings, read_signer
from baton_connector.wire import signing
from baton_connector.wire.failure import TransferError
from baton_connector.wire.signing import NO_SECRET, Signer


def own_address():
    return "own.invalid"


def test_settings_are_read_as_people_type_them():
    settings = read_settings({"host": " [::1] ", "port": "5600", "transport": "TCP\n"})
    assert settings.hosts(NO_SECRET, own_address) == [("::1", "::1")]
    assert (settings.port_at(2), settings.transport) == (5602, "tcp")
    assert read_settings({}).port_at(2) == 0


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"lease_sec": 5}, "lease_sec"),
        ({"lease_secs": 0}, "lease_secs"),
        ({"port": 70000}, "port"),
        ({"transport": "rdma"}, "rdma"),
    ],
)
def test_a_bad_setting_is_named(config, named):
    with pytest.raises(ValueError, match=named):
        read_settings(config)


def test_without_a_secret_the_connector_stays_on_loopback():
    assert read_settings({}).hosts(NO_SECRET, own_address) == [("127.0.0.1", "127.0.0.1")]
    with pytest.raises(ValueError, match="BATON_KV_SECRET"):
        read_settings({"host": "0.0.0.0"}).hosts(NO_SECRET, own_address)


@pytest.mark.parametrize(
    ("host", "hosts"),
    [
        ("", ("own.invalid", "own.invalid")),
        ("0.0.0.0", ("0.0.0.0", "own.invalid")),
        ("127.0.0.2", ("127.0.0.2", "127.0.0.2")),
    ],
)
def test_peers_are_told_an_address_that_they_can_dial(host, hosts):
    assert read_settings({"host": host}).hosts(Signer("secret"), own_address) == [hosts]


@pytest.mark.parametrize(
    "typed",
    [
        "127.0.0.1,::1",
        " 127.0.0.1, [::1], ",
        "127.0.0.1 ::1 127.0.0.1",
        '"127.0.0.1","::1"',
        ["127.0.0.1", "::1"],
        "127.0.0.0/8,::1",
        "127.9.9.9/8,::1",
    ],
)
def test_several_addresses_are_read_as_people_type_them(typed):
    hosts = read_settings({"host": typed}).hosts(NO_SECRET, own_address)
    assert hosts == [("127.0.0.1", "127.0.0.1"), ("::1", "::1")]


@pytest.mark.parametrize(
    ("typed", "signer", "cause"),
    [
        ("127.0.0.1,own.invalid", NO_SECRET, "own.invalid without BATON_KV_SECRET"),
        ("127.0.0.1,0.0.0.0", Signer("secret"), "0.0.0.0 among other addresses"),
        ("198.51.100.0/30", Signer("secret"), "no address in that network, only 127.0.0.1"),
        ("127.0.0.0/88", NO_SECRET, "127.0.0.0/88"),
        (",".join(f"127.0.0.{n}" for n in range(1, 18)), NO_SECRET, "17 addresses"),
    ],
)
def test_addresses_that_cannot_work_are_named(typed, signer, cause):
    with pytest.raises(ValueError, match=cause):
        read_settings({"host": typed}).hosts(signer, own_address)


@pytest.fixture
def signer_of(tmp_path, monkeypatch):
    monkeypatch.setattr(signing, "_REREAD_SECS", 0)

    def save_and_read(name, data):
        (tmp_path / name).write_bytes(data)
        monkeypatch.setenv("BATON_KV_SECRET_FILE", f"{tmp_path / name}\n")
        return read_signer()

    return save_and_read


def trusts(reader, writer):
    try:
        reader.check(b"use", b"data", writer.sign(b"use", b"data"))
    except TransferError:
        return False
    return True


@pytest.mark.parametrize("saved", [b"secret", b"secret\r\n", b"\xef\xbb\xbf\n secret \nold\n"])
def test_a_secret_file_is_the_same_however_it_was_saved(signer_of, saved):
    assert trusts(Signer("secret"), signer_of("file", saved))


def test_secrets_rotate_while_engines_run_and_no_step_breaks_a_pair(signer_of, tmp_path):
    first, second = signer_of("first", b"old"), signer_of("second", b"old")
    for step in ("old\nnew", "new\nold", "", "new"):  # a file is empty while it is rewritten
        for name in ("first", "second"):
            (tmp_path / name).write_text(step)
            assert trusts(first, second)
            assert trusts(second, first)
    assert [trusts(first, Signer(secret)) for secret in ("new", "old", "")] == [True, False, False]


@pytest.mark.parametrize(
    ("saved", "cause"), [(b" \n", "holds no secret"), ("secret".encode("utf-16"), "UTF-8")]
)
def test_an_unusable_secret_file_stops_the_start(signer_of, saved, cause):
    with pytest.raises(ValueError, match=f"BATON_KV_SECRET_FILE .*{cause}"):
        signer_of("file", saved)


def test_a_comment_is_no_secret_and_one_that_is_commented_out_stops_working(signer_of, tmp_path):
    signer = signer_of("file", b"# rotated in May\nleaked\n")
    assert (trusts(Signer("leaked"), signer), trusts(signer, Signer("# rotated in May"))) == (
        True,
        False,
    )
    (tmp_path / "file").write_text("#leaked\n")
    assert [trusts(signer, Signer(each)) for each in ("leaked", "#leaked", "")] == [False] * 3


@pytest.mark.parametrize("name", ["${KV_SECRET}", "$(KV_SECRET)", '"{{ secret }}"'])
def test_the_name_of_a_secret_is_not_taken_for_one(signer_of, name):
    for make in (lambda: Signer(name), lambda: signer_of("file", name.encode())):
        with pytest.raises(ValueError, match="is the name of a secret"):
            make()
