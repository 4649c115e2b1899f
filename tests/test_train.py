"""The loop. Most tests drive it with a script; those at the end train a tiny model."""

import math
from collections import Counter
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from ngu import NguError
from ngu.learner.learner import Learner
from tests.audit import audit
from tests.scripted import Sampler, chance, lines, prompts

MIXED = ["10", "0", "0", "0"]


def always(*texts):
    return lambda round_: texts


def graded(round_):
    """Mostly ties at several levels, with some spread, missing scores and failures."""
    draws = [sample.seed % 100 for sample in round_.samples]
    if draws[0] < 60:
        return [["0", "0", "3", "8", "10"][draws[1] % 5]] * 4
    texts = ["0", "0", "3", "8", "10", "a", "b", "0", "0", "10", "0", "c"]
    return [texts[draw % 12] for draw in draws]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_age": 0, "advantage_cap": 0.5},
        {"max_age": 1, "accept": "different", "advantage": "downsample", "max_lag": 0},
        {"max_age": -1, "advantage": "no_rescale", "retry_prob": 1, "max_rounds": 3},
    ],
)
def test_every_decision_and_advantage_follows_the_method(lab, settings):
    batches = lab.play(graded, steps=40, staleness=2, **settings)
    assert {"void", "failed", "solved", "contrast"} <= audit(lab.out).keys()
    logged = [r for r in lab.lines("rounds") if r["decision"] == "train"]
    trained = [(g.baseline, len(g.members)) for batch in batches for g in batch]
    assert trained == [(r["baseline"], len(r["advantages"])) for r in logged]


@pytest.mark.parametrize(("field", "wrong"), [("baseline", "0.3"), ("advantages", "[1, 0, 0, 0]")])
def test_the_audit_notices_a_wrong_number(lab, field, wrong):
    lab.play(always(*MIXED), steps=1)
    path = lab.out / "rounds.jsonl"
    path.write_text(path.read_text().replace("}", f', "{field}": {wrong}}}', 1))
    with pytest.raises(AssertionError):
        audit(lab.out)


@pytest.mark.parametrize(("staleness", "max_lag"), [(1, None), (2, None), (3, 0)])
def test_exactly_s_times_n_rounds_are_outstanding(lab, staleness, max_lag):
    seen = set()

    def count(loop):
        rounds = len(loop.queue) + len(loop.sampler.rounds) + len(loop.state.scoring)
        seen.add((rounds, len(loop.state.chains)))
        assert loop.problems.keys() <= loop.state.chains.keys()

    lab.after("generate", count)
    lab.after("finish_step", count)
    lab.play(chance(0.15), steps=15, staleness=staleness, max_lag=max_lag)
    assert seen == {(4 * staleness, 4 * staleness)}
    assert (sum(lab.column("metrics", "too_late")) > 0) == (max_lag is not None)


def test_staleness_0_runs_n_chains_to_their_ends_under_one_version(lab):
    lab.play(chance(0.2), steps=6, staleness=0)
    rounds = lab.lines("rounds")
    assert all(r["version"] == r["step"] - 1 == r["chain"] // 4 for r in rounds)
    assert sorted(r["chain"] for r in rounds if r["decision"] != "retry") == list(range(24))
    assert any(r["round"] for r in rounds)


def test_requests_are_served_in_order_and_a_retry_goes_to_the_back(lab):
    def script(round_):
        return ["0"] * 4 if (round_.chain, round_.number) == (0, 0) else MIXED

    lab.play(Sampler(script, lambda round_: 1, rows=1), steps=2, retry_prob=1, max_rounds=2)
    assert lab.column("rounds", "chain")[:6] == [0, 1, 2, 3, 0, 4]


def test_retries_draw_fresh_samples_and_fair_coins(lab):
    seeds = []

    def script(round_):
        seeds.extend(sample.seed for sample in round_.samples)
        return chance(0.1)(round_)

    lab.play(script, steps=250, save_every=0)
    assert len(set(seeds)) == len(seeds)
    lengths = [r["round"] + 1 for r in lab.lines("rounds") if r["decision"] != "retry"]
    going_on = 0.75 * 0.9**4
    error = math.sqrt(going_on / len(lengths)) / (1 - going_on)
    assert fmean(lengths) == pytest.approx(1 / (1 - going_on), abs=4 * error)


def test_chains_keep_their_history_across_epochs(lab):
    batches = lab.play(chance(0.1), rows=3, steps=10, staleness=2, max_age=-1)
    rounds = lab.lines("rounds")
    trained = [r for r in rounds if r["decision"] == "train"]
    sizes = [len(group.members) for batch in batches for group in batch]
    assert sizes == [4 * (r["round"] + 1) for r in trained] and max(sizes) > 4
    row = {r["chain"]: r["prompt"] for r in rounds}
    epochs = {tuple(row[3 * epoch + place] for place in range(3)) for epoch in range(8)}
    assert {tuple(sorted(epoch)) for epoch in epochs} == {(0, 1, 2)} and len(epochs) > 1


def test_max_rounds_ends_a_chain(lab):
    lab.play(chance(0.1), retry_prob=1, max_rounds=2)
    ends = {(r["round"], r["decision"]) for r in lab.lines("rounds") if r["reason"] == "failed"}
    assert ends == {(0, "retry"), (1, "give_up")}


@pytest.mark.parametrize(
    ("unit", "size", "target"),
    [
        ("prompts", lambda group: 1, 4),
        ("completions", lambda group: len(group.members), 16),
        ("tokens", lambda group: sum(len(m.sample.tokens) for m in group.members), 30),
    ],
)
def test_a_batch_closes_with_the_group_that_fills_it(lab, unit, size, target):
    for batch in lab.play(chance(0.15), steps=10, batch_unit=unit, batch_tokens=30):
        assert sum(map(size, batch[:-1])) < target <= sum(map(size, batch))


def test_without_refill_batches_shrink_and_empty_ones_take_no_step(lab):
    batches = lab.play(chance(0.05), steps=10, refill=False, retry_prob=0)
    rounds = lab.column("metrics", "rounds")
    assert len(batches) == 10 and all(batches) and min(map(len, batches)) < 4
    assert all(count % 4 == 0 for count in rounds) and max(rounds) > 4


def test_a_short_batch_closes_after_c_rounds(lab):
    def script(round_):
        return ["10"] * 4 if round_.chain % 5 else MIXED

    batches = lab.play(Sampler(script, lambda round_: 1), max_batch_rounds=10)
    assert lab.column("metrics", "rounds") == [10] * 4
    assert list(map(len, batches)) == [2] * 4


@pytest.mark.parametrize(
    ("text", "message", "settings"),
    [
        ("0", "100% failed.*solves none", {}),
        ("0", "100% failed.*solves none", {"staleness": 0}),
        ("10", "100% solved.*harder data", {"refill": False}),
        ("0 ", "100% of completions truncated.*--max-new-tokens", {}),
        ("2 ", "100% of completions truncated.*--max-new-tokens", {}),
        ("5", "tying, at 0.5.*--max-reward", {}),
        ("a", "100% void.*no scores", {}),
    ],
)
def test_pitfall_30_a_barren_run_saves_and_stops_after_3c_rounds(lab, text, message, settings):
    with pytest.raises(NguError, match=message):
        lab.play(always(*[text] * 4), max_batch_rounds=6, **settings)
    assert len(lab.lines("rounds")) == 18
    assert (lab.out / "checkpoint-0").is_dir()


@pytest.mark.parametrize(
    ("first", "message", "rounds"),
    [("c", "first 16 problems.*ValueError", 15), ("10", "Rewards are failing.*ValueError", 60)],
)
def test_a_reward_that_has_never_worked_stops_the_run_sooner(lab, first, message, rounds):
    with pytest.raises(NguError, match=message):
        lab.play(lambda round_: ["c" if round_.chain else first] * 4, max_batch_rounds=20)
    assert len(lab.lines("rounds")) == rounds
    assert (lab.out / "checkpoint-0").is_dir()


def test_a_reward_that_raises_voids_its_round_and_changes_no_baseline(lab, capsys):
    def script(round_):
        return MIXED if round_.number else ["10", "c", "0", "0"]

    batches = lab.play(script, steps=1, retry_prob=1, max_rounds=2)
    assert {(group.baseline, len(group.members)) for group in batches[0]} == {(0.25, 4)}
    (metrics,) = lab.lines("metrics")
    assert metrics["reward_errors"] == metrics["void"] == audit(lab.out)["void"] >= 4
    assert capsys.readouterr().out.count("A reward failed") == 1


def test_pitfall_11_cut_completions_are_trained_on_and_measured(lab):
    lab.play(always("10 0", "0       "), steps=1, samples_per_round=2, prompts_per_batch=1)
    (metrics,) = lab.lines("metrics")
    assert (metrics["trained_tokens"], metrics["sampled_tokens"]) == (12, 12)
    assert (metrics["mean_length"], metrics["truncated_share"]) == (6, 0.5)


@pytest.mark.parametrize(("reward", "count"), [(0.1, 3), (0.35, 8)])
def test_pitfall_18_equal_rewards_have_no_signal(lab, reward, count):
    def rounded(completions, **kwargs):
        return [reward * (i + 1) / (i + 1) + i * 1e-16 for i in range(len(completions))]

    with pytest.raises(NguError, match="100% failed"):
        lab.train(None, rounded, samples_per_round=count, max_batch_rounds=2)
    assert not lab.lines("metrics")


def test_pitfall_19_interleaved_chains_of_one_prompt_keep_their_own_baselines(lab):
    def script(round_):
        return ["10", "0"] if round_.chain % 2 or round_.number else ["0", "0"]

    lab.play(script, rows=1, samples_per_round=2, retry_prob=1, max_rounds=2)
    trained = [r for r in lab.lines("rounds") if r["decision"] == "train"]
    assert {(r["chain"] % 2, r["baseline"]) for r in trained} == {(1, 0.5), (0, 0.25)}


@pytest.mark.parametrize("missing", ["a", "b"])
def test_pitfall_20_a_missing_score_is_left_out(lab, missing):
    batches = lab.play(always("10", missing, "0", "0"), steps=1)
    assert [m.reward for m in batches[0][0].members] == [1, 0, 0]
    assert batches[0][0].baseline == pytest.approx(1 / 3)
    assert lab.column("metrics", "reward") == pytest.approx([1 / 3])
    assert lab.column("rounds", "rewards")[0] == [1, None, 0, 0]


def test_pitfall_29_late_rounds_are_dropped_before_the_batch_forms(lab):
    sampler = Sampler(always(*MIXED), lambda round_: 20 if round_.chain % 15 == 0 else 1)
    batches = lab.play(sampler, steps=20, max_lag=1, retry_prob=0)
    for version, batch in enumerate(batches):
        assert len(batch) == 4
        assert all(version - m.version <= 1 for group in batch for m in group.members)
    assert sum(lab.column("metrics", "too_late")) == audit(lab.out)["void"] > 0


def test_evaluation_comes_first_last_and_periodically_and_has_no_retries(lab):
    def script(round_):
        return ["10", "5", "a"] if len(round_.samples) == 3 else MIXED

    lab.play(script, steps=5, eval_every=2, eval_samples=3)
    assert lab.column("eval", "step") == [0, 2, 4, 5]
    assert {(e["problems"], e["pass@1"], e["reward"]) for e in lab.lines("eval")} == {
        (4, 0.5, 0.75)
    }


def test_training_on_the_evaluation_problems_is_refused_or_labelled(lab, capsys):
    settings = {"eval_data": lab.data, "eval_every": 9, "steps": 1}
    with pytest.raises(NguError, match="--allow-overlap"):
        lab.play(chance(0.5), **settings)
    lab.play(chance(0.5), **settings, allow_overlap=True)
    assert lab.column("eval", "overlap") == [40, 40]
    assert "40 of them trained on" in capsys.readouterr().out


# With a tiny model


def test_slow_rewards_change_no_result(lab):
    def reward(slow):
        def score(completions, completion_ids, **kwargs):
            import time

            time.sleep(slow * (sum(completion_ids[0]) % 4))
            return [float(text[:1] == "1") for text in completions]

        return score

    results = []
    for name, slow, workers in (("quick", 0, 1), ("slow", 0.01, 3)):
        out = lab.root / name
        final = lab.train(None, reward(slow), out=out, reward_workers=workers, staleness=2)
        rounds = [(r["chain"], r["version"], r["rewards"]) for r in lines(out, "rounds")]
        results.append((rounds, (final / "model.safetensors").read_bytes()))
    assert results[0] == results[1]
    assert audit(out)["failed"]


def test_a_dataset_and_closures_train_from_python(lab):
    datasets = pytest.importorskip("datasets")
    wanted = set("abc")
    rows = datasets.Dataset.from_list([row | {"level": "low"} for row in prompts(20)])

    def letter(completions, level, **kwargs):
        return [float(text[:1] in wanted and level[0] == "low") for text in completions]

    rewards = [letter, lambda completions: [0.0] * len(completions)]
    held = [{"prompt": "a=", "level": "low"}, {"prompt": "b=", "level": "high"}]
    final = lab.train(rows, rewards, held, eval_every=9, max_reward=1, bucket_column="level")
    assert final == lab.out / "checkpoint-4"
    assert lab.lines("eval")[-1]["buckets"]["high"].items() >= {"problems": 1, "pass@1": 0}.items()
    assert all(lab.column("metrics", "rewards/letter"))
    assert {len(texts) for texts in lab.column("samples", "completions")} == {4}
    assert lab.column("samples", "step") == [1, 2, 3, 4]


def test_a_reward_from_trl_trains_unchanged(lab):
    rewards = pytest.importorskip("trl.rewards")
    lab.train(None, rewards.get_soft_overlong_punishment(8, 8), steps=2)
    for line in lab.lines("rounds"):
        assert line["rewards"] == pytest.approx([-length / 8 for length in line["lengths"]])
    assert audit(lab.out)["contrast"] == 8


def test_pitfall_17_a_nan_gradient_changes_nothing_and_is_reported(lab, capsys):
    lab.after("backward", lambda learner: learner.weights.gradient[0].fill_(math.nan), Learner)
    final = lab.train(steps=1)
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (lab.model, final))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not any(t.any() for t in load_file(final / "resume/optimizer-0.safetensors").values())
    assert lab.column("metrics", "grad_norm") == [None]
    assert "Step 1 changed nothing" in capsys.readouterr().out


def test_pitfall_21_a_reward_list_of_the_wrong_length_stops_the_run_before_any_update(lab):
    def short(completions, **kwargs):
        return [1.0]

    with pytest.raises(NguError, match=r"short.*\b1\b.*\b8\b"):
        lab.train(None, short, samples_per_round=8)
    assert not lab.lines("metrics")


def test_pitfall_22_math_verify_with_its_alarms_works_in_a_reward(lab):
    pytest.importorskip("math_verify")

    def verified(completions, **kwargs):
        from math_verify import parse, verify

        gold = parse(r"$\frac{1}{3}$")
        return [float(verify(gold, parse(rf"\boxed{{\frac{{1}}{{{d}}}}}"))) for d in (3, 4, 3, 5)]

    lab.train(None, verified, steps=1)
    assert lab.column("rounds", "rewards") == [[1, 0, 1, 0]] * 4


def test_pitfall_32_a_reward_worker_that_dies_is_replaced(lab):
    marker = lab.root / "died"

    def fragile(completions, trainer_state, **kwargs):
        import os

        if trainer_state.global_step == 1 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return [1.0, 0.0, 0.0, 0.0]

    lab.train(None, fragile)
    assert marker.exists() and audit(lab.out) == Counter(contrast=16)
