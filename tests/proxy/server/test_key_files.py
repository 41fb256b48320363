"""Key files, as people write them and as they take keys out again."""

import pytest

from baton_proxy.server import keys
from baton_proxy.server.key_files import read_keys
from baton_proxy.settings import Settings, TeamSettings
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_RELOAD_SECS", 0.02)
    monkeypatch.setattr(keys, "GRACE_SECS", 0.2)
    return tmp_path / "keys"


@pytest.mark.parametrize(
    ("line", "key"),
    [
        *((line, "sk-a") for line in ('"sk-a"', "'sk-a'", ' "sk-a"  # rag', "sk-a\t#é")),
        *((key, key) for key in ("sk#2", "YWJjZA==", "a+/b1Zg=", "pa$5word", "correct horse")),
        *((f'"{key}"', key) for key in ("a,b", "A=b", "a #b")),
    ],
)
def test_a_key_is_read_as_it_was_meant(file, line, key):
    file.write_text(f"# all\n{line}\n  # indented\n")
    assert read_keys(str(file)) == [key.encode()]


@pytest.mark.parametrize(
    "line",
    [
        *("API_KEY=hush", "export KEY='hush'", "api_key = hush", "API_KEY=", "hush-a,hush-b"),
        *("hush-a; hush-b", "hush-a hush-b", '"hush-a", "hush-b"', "- hush", "* hush", "keys:"),
        *("chat: hush", "api-key:hush", "Bearer hush", '["hush"]', "[", "---", '"hush', '""'),
        *("${KEY}", '"$KEY"', "{{ key }}", "<key>", "// hush", "hush-" * 9000),
    ],
    ids=lambda line: line[:20],
)
def test_a_line_that_is_not_one_key_is_named_and_not_shown(file, line):
    file.write_text(f"sk-good\n{line}\n")
    with pytest.raises(ValueError, match="line 2 of the key file") as refusal:
        read_keys(str(file))
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("setting", ["api_key", "admin_key", "engine_api_key"])
def test_a_flag_that_names_a_variable_is_refused(setting):
    with pytest.raises(ValueError, match="name of a variable"):
        Settings(**{setting: ("$(KEY)",) if setting == "api_key" else "${KEY}"})


@pytest.mark.parametrize("has_others", [True, False])
@pytest.mark.parametrize("text", ["# sk-leaked\n", "", None, "KEY=sk-new\n"], ids=repr)
async def test_a_teams_only_key_stops_working_once_it_has_left_its_file(
    serve, file, text, has_others
):
    file.write_text("sk-leaked\n")
    team = TeamSettings("chat", api_key_file=str(file))
    cluster = await serve(teams=(team,), api_key=("sk-other",) * has_others)

    async def statuses(*keys):
        return [(await cluster.ask(headers={"x-api-key": key})).status_code for key in keys]

    file.unlink() if text is None else file.write_text(text)
    await eventually(lambda: cluster.proxy.keys.cache_secret("chat") is None)
    assert await statuses("sk-leaked", "", "sk-other") == [401, 401, 200 if has_others else 401]
    assert str(file) in (await cluster.status())["warnings"][0]
    file.write_text("sk-new\n")
    await eventually(lambda: not cluster.proxy.keys.problems)
    assert await statuses("sk-new") == [200]


def test_a_proxy_starts_again_with_a_team_whose_key_is_revoked_if_another_has_one(file):
    file.write_text("# sk-leaked\n")
    teams = (TeamSettings("chat", api_key_file=str(file)),)
    assert keys.Keys(Settings(teams=teams, api_key=("sk-other",))).for_clients() == "sk-other"
    with pytest.raises(ValueError, match="holds no key"):
        keys.Keys(Settings(teams=teams))
