"""--retry-prob auto."""

import pytest

from ngu import Config, NguError
from ngu.chain import MOST_FAILED, retry_chance
from ngu.run.cli import parse
from tests import scripted


def hopeless(share):
    return lambda round_: scripted.chance(0.6 * (hash(tuple(round_.prompt)) % 100 >= share))(round_)


def test_the_rule():
    chances = [retry_chance(Config(retry_prob="auto"), f) for f in (0, 0.06, 0.15, 0.3, 1)]
    assert chances == pytest.approx([0.9, 0.8, 0.5, 0, 0])
    assert retry_chance(Config(retry_prob=0.95), 1) == 0.95


def test_it_is_a_setting_like_any_other(tmp_path):
    config = parse(["--model=m", "--retry-prob=auto"])
    (path := tmp_path / "c.toml").write_text(config.to_toml())
    assert parse(["--config", str(path)]) == config != parse(["--model=m", "--retry-prob=.5"])
    with pytest.raises(NguError, match="--retry-prob"):
        Config(retry_prob="often")


@pytest.mark.parametrize(("share", "low", "high"), [(5, 0.65, 0.85), (60, 0, 0)])
def test_it_retries_few_hopeless_prompts_and_not_many(lab, share, low, high):
    lab.play(hopeless(share), 3000, retry_prob="auto", prompts_per_batch=64, steps=40)
    assert low <= lab.column("metrics", "retry_prob")[-1] <= high
    late = lab.lines("rounds")[-1500:]
    failed = sum(line["reason"] == "failed" for line in late) / sum(
        not line["round"] for line in late
    )
    assert failed < max(MOST_FAILED, share / 100) + 0.06


def test_its_state_survives_a_resume(lab):
    def history(out):
        return [(line["chain"], line["decision"]) for line in scripted.lines(out, "rounds")]

    settings = {"rows": 500, "retry_prob": "auto", "prompts_per_batch": 64}
    lab.play(hopeless(10), steps=16, out=lab.root / "whole", **settings)
    lab.play(hopeless(10), steps=16, save_every=8, keep_checkpoints=0, **settings)
    (lab.out / "checkpoint-16").rename(lab.root / "aside")
    lab.play(hopeless(10), steps=16, resume=True, **settings)
    assert history(lab.out) == history(lab.root / "whole")
    assert sum(lab.column("metrics", "retried")[8:]) > 20
