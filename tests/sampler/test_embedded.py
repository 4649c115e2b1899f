import copy
import json
import warnings
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ngu.errors import NguError
from ngu.model.load import adopt
from ngu.rollout import Round, Sample, Sampling, derive_seed
from ngu.sampler.embedded import EmbeddedSampler, Pace
from ngu.sampler.scheduler import Limits
from tests import tiny

EAGER = Pace(steps=1, ahead=False, page_size=4, prefill_rows=7)
AHEAD = Pace(steps=3, ahead=True, page_size=16, prefill_rows=32)  # as on a GPU
PACES = pytest.mark.parametrize("pace", [EAGER, AHEAD], ids=["eager", "ahead"])
SYSTEM = [5, 6, 7, 8] * 5
PROMPTS = [[3], [*SYSTEM, 2], [*SYSTEM, 9, 9, 4], SYSTEM[:17], [*SYSTEM, 2]]


def make(original, pace, device="cpu", cache=2000, rows=12, new=20, stops=(tiny.EOS,), **options):
    context = options.pop("context", 512)
    model = adopt(copy.deepcopy(original).to(device), context)
    memory = torch.zeros(cache * model.shape.cached_per_token, device=device)
    limits = Limits(rows, new, context, frozenset(stops))
    return EmbeddedSampler(
        model, memory, limits, 23, options.pop("temperature", 1.0), pace, **options
    )


def requests(prompts=PROMPTS, samples=3, seed=0):
    rounds = (
        Round(chain, 0, prompt, [Sample(derive_seed(seed, chain, i)) for i in range(samples)])
        for chain, prompt in enumerate(prompts)
    )
    return lambda: next(rounds, None)


def drain(sampler, source):
    finished = []
    for _ in range(20_000):
        ended = sampler.turn(source)
        if not (ended or sampler.rounds):
            return finished
        finished += ended
    raise AssertionError("the sampler is stuck")


def tokens_of(rounds):
    return {r.chain: [sample.tokens for sample in r.samples] for r in rounds}


def assert_own_logps(original, rounds, temperature=1.0):
    for round_ in rounds:
        for sample in round_.samples:
            expected = tiny.own_logps(original, round_.prompt, sample.tokens, temperature)
            assert sample.logps == pytest.approx(expected.tolist(), abs=2e-5)


@PACES
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_logps_are_those_of_transformers(kind, pace):
    original = tiny.model(kind)
    rounds = drain(make(original, pace, temperature=0.7), requests())
    assert sorted(r.chain for r in rounds) == list(range(len(PROMPTS)))
    assert_own_logps(original, rounds, 0.7)
    samples = [sample for r in rounds for sample in r.samples]
    assert {sample.truncated for sample in samples} == {False, True}
    for sample in samples:
        assert tiny.EOS not in sample.tokens[:-1]
        assert sample.truncated == (sample.tokens[-1] != tiny.EOS)
        assert len(sample.tokens) == 20 or not sample.truncated


def test_the_whole_engine_on_each_set_of_kernels(kernels):
    original = tiny.model(num_hidden_layers=1)
    rounds = drain(make(original, AHEAD, kernels, rows=4, new=4), requests(PROMPTS[:3], 2))
    assert_own_logps(original, rounds)


@PACES
@pytest.mark.parametrize("cache", [112, 160])
def test_a_full_cache_changes_no_token(pace, cache, device):
    original = tiny.model()
    small = make(original, pace, device, cache=cache, new=40, stops=())
    rounds = drain(small, requests())
    assert tokens_of(rounds) == tokens_of(
        drain(make(original, EAGER, new=40, stops=()), requests())
    )
    assert_own_logps(original, rounds)
    small.scheduler.pages.forget()
    assert not small.scheduler.pages.holders


def test_a_cache_too_small_for_one_sequence_is_refused():
    with pytest.raises(NguError, match="--max-new-tokens"):
        make(tiny.model(), EAGER, cache=40)


@PACES
def test_completions_end_with_the_context(pace):
    rounds = drain(make(tiny.model(), pace, stops=(), context=24), requests())
    for round_ in rounds:
        assert {len(s.tokens) for s in round_.samples} == {min(20, 24 - len(round_.prompt))}


def test_shared_prefixes_are_computed_once_a_version():
    sampler, prefilled = make(tiny.model(), EAGER, new=1), []
    sampler.runner.model.register_forward_pre_hook(lambda _, args: prefilled.append(len(args[0])))
    prompts = [[*SYSTEM, 2, 3], [*SYSTEM, 9, 9, 4], [*SYSTEM, 2, 3]]
    for version, expected in [(0, 20 + 1 + 2), (0, 0), (1, 20 + 1 + 2)]:
        if version:
            with sampler.new_weights(version):
                pass
        prefilled.clear()
        drain(sampler, requests(prompts))
        assert sum(prefilled) - 9 == expected  # 9 rows decode


def test_pitfall_08_every_sample_has_its_own_noise():
    sampler = make(tiny.model(initializer_range=0.001), EAGER, new=32, stops=())

    def completions(seed):
        rounds = drain(sampler, requests([[3]] * 6, 4, seed))
        return {tuple(sample.tokens) for r in rounds for sample in r.samples}

    assert len(completions(0)) == 24
    assert completions(0) == completions(0)
    assert not completions(0) & completions(1)


def swap_weights(sampler, original):
    with sampler.new_weights(sampler.version + 1):
        sampler.runner.model.load_state_dict(adopt(copy.deepcopy(original), 64).state_dict())


@PACES
def test_pitfall_25_no_prefix_outlives_its_weights(pace, device):
    sampler, new = make(tiny.model(), pace, device), tiny.model(seed=1)
    drain(sampler, requests())
    swap_weights(sampler, new)
    rounds = drain(sampler, requests())
    assert {r.version for r in rounds} == {1}
    assert_own_logps(new, rounds)


@PACES
@pytest.mark.parametrize("borrowed", [False, True])
def test_pitfall_28_sequences_go_on_under_new_weights(pace, borrowed, device):
    old, new = tiny.model(), tiny.model(seed=1)
    sampler, source = make(old, pace, device, stops=(), borrowed=borrowed), requests(PROMPTS[1:2])
    for _ in range(6 // pace.steps):
        assert not sampler.turn(source)
    swap_weights(sampler, new)
    [round_] = drain(sampler, source)
    assert round_.version == 0
    for sample in round_.samples:
        before, after = (
            tiny.own_logps(m, round_.prompt, sample.tokens).tolist() for m in (old, new)
        )
        assert len(sample.tokens) == 20
        assert sample.logps[:6] == pytest.approx(before[:6], abs=2e-5)
        assert sample.logps[6:] != pytest.approx(before[6:], abs=1e-2)
        if borrowed:  # the cache was rebuilt, so the rest is the new model's alone
            assert sample.logps[6:] == pytest.approx(after[6:], abs=2e-5)


@PACES
@pytest.mark.parametrize("stop_at", [1, 2, 5])
def test_snapshots_and_evaluations_change_nothing(pace, stop_at, device):
    def run(interruption):
        sampler, source = make(tiny.model(), pace, device, cache=300), requests()
        finished = [r for _ in range(stop_at) for r in sampler.turn(source)]
        swap_weights(sampler, tiny.model(seed=1))  # the cache now cannot be recomputed
        if interruption == "evaluation":
            with sampler.aside(Sampling(1.0)):
                assert len(drain(sampler, requests(seed=9))) == len(PROMPTS)
        if interruption == "resume":
            state, cache = sampler.snapshot()
            sampler = make(tiny.model(seed=1), pace, device, cache=300)
            sampler.restore(json.loads(json.dumps(state)), cache, 1)
        finished += drain(sampler, source)
        return [(r.chain, r.version, [vars(s) for s in r.samples]) for r in finished]

    assert run("evaluation") == run(None) == run("resume")


@pytest.mark.parametrize("other", [AHEAD, EAGER])
def test_a_snapshot_opens_on_other_hardware(other):
    original, source = tiny.model(), requests()
    sampler = make(original, EAGER)
    finished = [r for _ in range(6) for r in sampler.turn(source)]
    moved = make(original, other, cache=96)
    moved.restore(*sampler.snapshot(), 0)
    finished += drain(moved, source)
    assert tokens_of(finished) == tokens_of(drain(make(original, EAGER), requests()))


@pytest.mark.parametrize("tokens", [1500, pytest.param(12_000, marks=pytest.mark.gpu)])
def test_long_completions(device, tokens):
    original = tiny.model(num_hidden_layers=1, max_position_embeddings=16_384)
    pace = replace(AHEAD, steps=8, prefill_rows=512)
    options = {"cache": tokens * 3 // 2, "new": tokens, "stops": (), "context": 16_384}
    [round_] = drain(make(original, pace, device, **options), requests(PROMPTS[1:2], 2))
    for sample in round_.samples:  # both do not fit at once, so one was recomputed
        expected = tiny.own_logps(original.to(device), round_.prompt, sample.tokens)
        assert len(sample.tokens) == tokens
        assert sample.logps == pytest.approx(expected.tolist(), abs=1e-3)  # fp32 angles


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.counts[op.__name__.split(".")[0]] += 1
        return op(*args, **kwargs or {})


def test_launches_and_syncs_in_a_decode_step(monkeypatch):
    """On the meta device, which has no values: reading one back would raise."""

    def count(layers):
        sampler = make(tiny.model(num_hidden_layers=layers), AHEAD)
        runner, ops = sampler.runner, Ops()
        runner.model.to("meta").frequencies = runner.model.frequencies.to("meta")
        runner.head = replace(runner.head, weight=runner.model.output.to("meta"))
        for name in ("cache", "words", "pages", "drawn"):
            setattr(runner, name, getattr(runner, name).to("meta"))
        with monkeypatch.context() as patch, ops:
            patch.setattr("ngu.kernels.dispatch.runs_triton", lambda tensor: True)
            patch.setattr(
                "triton.runtime.jit.KernelInterface.__getitem__",
                lambda *_: lambda *args, **kwargs: ops.counts.update(["triton"]),
            )
            runner._forward(16, decoding=True)
        return ops.counts

    one, two = count(1), count(2)
    assert two - one == {"triton": 7, "mm": 4}
    assert (one - (two - one)).total() <= 22  # outside the layers


def test_the_host_reads_results_once_a_turn_and_a_turn_late(monkeypatch):
    sampler, source, events = make(tiny.model(), AHEAD, stops=()), requests(PROMPTS[:1]), []
    sampler.runner.model.register_forward_hook(lambda *_: events.append("step"))
    record = sampler.scheduler.record
    monkeypatch.setattr(sampler.scheduler, "record", lambda *a: (events.append("read"), record(*a)))
    for _ in range(3):
        sampler.turn(source)
    assert events == ["step"] * 3 + (["step"] * 3 + ["read"] * 3) * 2  # three rows are read


@pytest.mark.gpu
def test_steps_replay_graphs_and_never_synchronise():
    sampler = make(tiny.model(), AHEAD, "cuda")
    expected = tokens_of(drain(sampler, requests()))
    with sampler.new_weights(1):
        sampler.runner.model = None  # only graphs can run now
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        assert tokens_of(drain(sampler, requests())) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")
