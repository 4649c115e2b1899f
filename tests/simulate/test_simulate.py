import random
from dataclasses import replace

import numpy as np
import pytest

from ngu import Config, NguError
from ngu.analysis.stored import Stored
from ngu.analysis.times import Times
from ngu.simulate.__main__ import main
from ngu.simulate.cluster import Setup, simulate
from ngu.simulate.fit import fit_speeds
from ngu.simulate.machines import Speeds, VirtualWorker
from ngu.simulate.setups import setup_of
from ngu.simulate.workload import Described
from tests.profile.test_profile import ran, stored

FREE_LEARNER = Speeds(0.01, 0, 0, 0, 0)


def mean_rounds(q, k, p):
    return 1 / (1 - p * (1 - q) ** k)


def group_chance(q, k, p):
    return (1 - (1 - q) ** k) * mean_rounds(q, k, p) - q**k


def setup(rates, workers=4, speeds=FREE_LEARNER, spread=0.5, **settings):
    config = Config(**{"sampler": "vllm", "prompts_per_batch": 32, "steps": 40} | settings)
    return Setup(config, workers, 1, speeds, Described(rates, 100, spread, 2000), 100_000)


@pytest.mark.parametrize(("k", "p", "staleness"), [(4, 0.75, 1), (2, 0.5, 0), (8, 0, 2)])
def test_it_matches_the_closed_forms(k, p, staleness):
    rates, settings = np.array([0.02, 0.2, 0.6, 0.95]), {"max_age": -1, "staleness": staleness}
    given = setup(list(rates), samples_per_round=k, retry_prob=p, steps=80, **settings)
    rounds, groups = mean_rounds(rates, k, p), group_chance(rates, k, p)
    predicted = simulate(given)
    assert predicted.rounds_per_chain == pytest.approx(rounds.mean(), rel=0.04)
    assert predicted.groups_per_chain == pytest.approx(groups.mean(), rel=0.05)
    for what, expected in (("tokens", rounds), ("groups", groups)):
        shares = [part[what] for part in predicted.composition.values()]
        assert shares == pytest.approx(expected / expected.sum(), abs=0.03)


def test_times_that_can_be_worked_out_by_hand():
    """32 rounds of 4 x 100 tokens take 1 s. All are trained on, which takes 3 s and a sync of 1."""
    given = setup([0.5], speeds=Speeds(0.01, 0, 3, 0, 1), spread=0, retry_prob=0, refill=False)
    waves = simulate(replace(given, config=replace(given.config, staleness=0)))
    assert (waves.tokens_per_s, waves.idle, waves.lag) == pytest.approx((12_800 / 5, 0.6, 0))
    turns = simulate(replace(given, config=replace(given.config, sampler="embedded")))
    assert (turns.tokens_per_s, turns.idle) == pytest.approx((12_800 / 5, 0))
    overlapped = simulate(given)
    assert (overlapped.tokens_per_s, overlapped.idle) == pytest.approx((12_800 / 4, 0.5), rel=0.04)


def test_the_steady_state_leaves_the_warm_up_out(monkeypatch):
    monkeypatch.setattr("ngu.simulate.cluster.LEAST_ROUNDS", 0)
    given = setup([0.5], spread=1.0, staleness=4, prompts_per_batch=200, workers=64, retry_prob=0)
    short, long = (simulate(replace(given, config=replace(given.config, steps=n))) for n in (4, 60))
    steady = simulate(replace(given, steady=True))
    assert short.tokens_per_s < 0.8 * long.tokens_per_s
    assert steady.tokens_per_s == pytest.approx(long.tokens_per_s, rel=0.1)


def test_a_worker_slows_down_with_its_load():
    worker = VirtualWorker(Speeds(1, 0.5, 0, 0, 0))
    worker.add("a", [2, 4], 0)
    assert (worker.next_s(), worker.end_next()) == (4, [])
    worker.add("b", [1, 1], 5.5)
    assert (worker.next_s(), worker.end_next(), worker.busy_s) == (8, ["a", "b"], 8)


def test_speeds_are_recovered_from_the_log_of_a_token_by_token_worker(tmp_path):
    rng, now_s, live, rounds = random.Random(0), 0.0, [], []
    for step in range(6000):
        if rng.random() < 0.02 + 0.1 * (step // 1000 % 2):
            lengths = [rng.randint(20, 200) for _ in range(2)]
            rounds.append(ran(0, now_s, None) | {"lengths": lengths})
            live += [[length, rounds[-1]] for length in lengths]
        now_s += 0.01 + 0.0004 * len(live)
        for sequence in live:
            sequence[0], sequence[1]["finished_s"] = sequence[0] - 1, now_s
        live = [sequence for sequence in live if sequence[0]]
    run = stored(tmp_path, rounds[:-30])
    trained = np.cumsum([100, 100, 300, 200]).tolist()
    run.steps = [
        {"wall_s": -1, "sync_s": 0.5, "learner_s": took_s, "trained_tokens": total}
        for took_s, total in zip((9, 3, 5, 4), trained, strict=True)
    ]
    assert list(vars(fit_speeds(Times(run))).values()) == pytest.approx(
        [0.01, 4e-4, 2, 0.01, 0.5], rel=0.1
    )


def test_a_runs_pass_rates_and_lengths_carry_over(lab, capsys):
    lab.train(steps=12, prompts_per_batch=16, lr=0, retry_prob=0)
    run = Stored(lab.out)
    fitted = setup_of(run)
    predicted = simulate(fitted)
    assert fitted.prompts == 40
    groups_per_chain = run.column("groups").sum() / run.column("rounds").sum()
    assert predicted.groups_per_chain == pytest.approx(groups_per_chain, abs=0.08)
    tokens = predicted.tokens_per_s * predicted.seconds
    assert tokens == pytest.approx(run.steps[-1]["sampled_tokens"], rel=0.15)
    main([str(lab.out), "--retry-prob", "0", "auto", "--samples-per-round", "8", "--steps=4"])
    assert "N 16, K 8, T 4, S 1" in capsys.readouterr().out


@pytest.mark.parametrize(("token_s", "learners"), [(1e-6, 1), (1e-1, 15)])
def test_the_split_follows_the_slower_side(capsys, token_s, learners):
    main(["--gpus=16", "--steps=8", "--prompts-per-batch=64", f"--trained-token-s={token_s}"])
    assert f"give the learner {learners} and workers {16 - learners}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pass-rates", "0"], "nothing to learn from"),
        (["--pass-rates", "2"], "--pass-rates"),
        (["--retry-prob", "1"], "never gives up"),
        (["--workers", "99999"], "over the limit"),
        (["--decode-s=0", "--sequence-s=0"], "must take some time"),
        (["--gpus=4", "--workers=2"], "drop --workers"),
    ],
)
def test_bad_input_is_named(flags, message):
    with pytest.raises(NguError, match=message):
        main(flags)
