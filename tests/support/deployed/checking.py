"""Runs `baton check`, and reads what it prints."""

import json

from click.testing import CliRunner

from baton_deploy.cli import main


def check(*words, env=None):
    """With `color`, click leaves escapes in the output, as it does on a terminal."""
    runner = CliRunner()
    return runner.invoke(main, ["check", *words], env=env, catch_exceptions=False, color=True)


def report(*words, env=None):
    result = check(*words, "--json", env=env)
    assert result.exit_code in (0, 1), result.output
    found = json.loads(result.stdout)
    assert found["ok"] == (result.exit_code == 0)
    return found


def sized(folder, prompt_tokens, answer_tokens, *more):
    lengths = "--prompt-tokens", str(prompt_tokens), "--answer-tokens", str(answer_tokens)
    return "--size", "--costs", str(folder / "costs.json"), *lengths, *more


def between(prefill, decode):
    return "--prefill", prefill.url, "--decode", decode.url


def statuses(subject):
    return {finding["check"]: finding["status"] for finding in subject["checks"]}


def problems(found):
    subjects = [found["proxy"], *found["engines"], *found["pairs"], found["size"]]
    findings = [finding for subject in subjects if subject for finding in subject["checks"]]
    return [finding for finding in findings if finding["status"] != "pass"]


def only_failure(found, check, cause):
    findings = problems(found)
    verdicts = [(each["check"], each["status"], each["cause"]) for each in findings]
    assert verdicts == [(check, "fail", cause)], findings
    assert not found["ok"]
    return findings[0]
