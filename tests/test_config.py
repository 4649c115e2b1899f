"""Settings: from flags, files and presets, and what is refused."""

import re
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.config import Config, flag
from ngu.errors import NguError
from ngu.run.cli import parse
from ngu.settings import read_settings


def test_the_quickstarts_values_never_reach_a_users_own_model_or_data():
    assert parse([]) == Config(**read_settings("quickstart")) != Config()
    assert parse(["--seed", "3"]) == replace(parse([]), seed=3)
    assert parse(["--data=x.csv"]) == Config(data="x.csv")
    c = parse(["--model", "m"])
    assert (c.prompts_per_batch, c.samples_per_round, c.retry_prob, c.max_age) == (16, 4, "auto", 4)
    assert (c.staleness, c.refill, c.lr, c.kl, c.max_new_tokens) == (1, True, 1e-6, 0, 1024)


def test_flags_override_a_file_and_may_complete_it(tmp_path):
    (path := tmp_path / "c.toml").write_text("\ufeffretry-prob = 1\nsteps = 7\nlr = 2")
    config = parse(["--config", str(path), "--steps", "9", "--max-rounds", "3", "--no-refill"])
    assert config == Config(retry_prob=1, steps=9, lr=2, max_rounds=3, refill=False)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(text=st.text(), lr=st.floats(0, 1))
def test_config_toml_reads_back(tmp_path_factory, text, lr):
    config = Config(system_prompt=text, reward=("math", text), lr=lr)
    (path := tmp_path_factory.getbasetemp() / "c.toml").write_bytes(config.to_toml().encode())
    assert Config(**read_settings(path)) == config


@pytest.mark.parametrize(
    "wrong",
    [
        {"samples_per_round": 1},
        {"retry_prob": 1.5},
        {"retry_prob": 1},
        {"temperature": 0},
        {"lr": float("nan")},
        {"steps": 2.5},
        {"steps": True},
        {"advantage": "mean"},
        {"batch_unit": "tokens", "refill": False},
        {"resume": True},
    ],
)
def test_a_bad_setting_is_refused_by_its_flag(wrong):
    with pytest.raises(NguError, match=flag(next(iter(wrong)))):
        Config(**wrong)


@pytest.mark.parametrize(
    ("text", "message"), [("stepz = 3", "did you mean steps"), ("steps =", "not valid TOML")]
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "c.toml").write_text(text)
    with pytest.raises(NguError, match=message):
        parse(["--config", str(path)])


@pytest.mark.parametrize("name", ["top_k", "top_p"])
def test_pitfall_06_truncated_sampling_is_refused(tmp_path, capsys, name):
    with pytest.raises(SystemExit):
        parse([flag(name), "2"])
    assert flag(name) in capsys.readouterr().err
    (path := tmp_path / "c.toml").write_text(f"{name} = 2")
    with pytest.raises(NguError, match=name):
        parse(["--config", str(path)])


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "ngu.train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--retry-prob" in done.stdout
    heavy = "torch|transformers|triton|datasets|sympy|numpy"
    assert not re.search(rf"\| +({heavy})$", done.stderr, re.M)


def test_the_docs_name_only_flags_that_exist():
    known = {flag(field.name) for field in fields(Config)} | {"--config", "--arm", "--help"}
    for page in ("settings", "migrating", "runs", "method", "data", "models", "rewards", "study"):
        text = (Path(__file__).parents[1] / f"docs/{page}.md").read_text()
        named = {name.replace("--no-", "--") for name in re.findall(r"(?<![\w-])--[a-z-]+\w", text)}
        assert named <= known, page
