import json
import random
import shutil
import threading
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pynvml
import pytest

from ngu import Config, NguError
from ngu.analysis import spans
from ngu.analysis.stored import Stored
from ngu.analysis.times import Times
from ngu.profile import tokens
from ngu.profile.__main__ import main
from ngu.profile.advice import bottleneck
from ngu.run import gpus
from tests import scripted
from tests.pages.browser import showing
from tests.pages.test_report import HOSTILE


def stored(folder, rounds, steps=(), events=(), **settings):
    """`rounds` differ from a trained first round. `steps` are (end, learning, sync) in seconds."""
    folder.mkdir(exist_ok=True)
    (folder / "config.toml").write_text(Config(**{"sampler": "vllm"} | settings).to_toml())
    usual = {"step": 1, "prompt": 0, "round": 0, "version": 0, "worker": 0, "queued_s": 0}
    usual |= {"decision": "train", "reason": "contrast", "rewards": [1, 0], "lengths": [5, 5]}
    usual |= {"started_s": 0, "finished_s": 10}
    logs = {
        "rounds": [usual | {"chain": number} | line for number, line in enumerate(rounds)],
        "metrics": [dict(zip(("wall_s", "learner_s", "sync_s"), s, strict=True)) for s in steps],
        "events": events,
    }
    for name, lines in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Stored(folder)


def ran(worker, start, end):
    return {"worker": worker, "queued_s": start, "started_s": start, "finished_s": end}


@pytest.mark.parametrize("seed", range(20))
def test_spans_agree_with_counting_each_second(seed):
    rng = random.Random(seed)
    pairs = [sorted(rng.choices(range(30), k=2)) for _ in range(rng.randrange(8))]
    stretches = np.array(pairs, float).reshape(-1, 2)
    counts = [sum(a <= second < b for a, b in pairs) for second in range(30)]
    assert spans.depth(stretches, np.arange(31)).tolist() == counts
    inside = sum(map(bool, counts[5:12] + counts[20:]))
    assert spans.covered(stretches, np.array([[5, 12], [20, 30]])) == inside


def test_each_workers_shares_of_its_time_in_service(tmp_path):
    rounds = [ran(0, 0, 6), ran(0, 2, 8), ran(1, 5, 10)]
    events = [{"kind": "join", "worker": n, "at_s": at} for n, at in ((0, 0), (1, 5), (2, 0))]
    events += [
        {"kind": "leave", "worker": 2, "at_s": 5},
        {"kind": "evaluation", "at_s": 9, "for_s": 1},
    ]
    times = Times(stored(tmp_path, rounds, [(7, 2, 1)], events, staleness=0))
    shares = [list(worker.shares.values()) for worker in times.workers]  # busy, idle, sync, other
    np.testing.assert_allclose(
        shares, [[0.7, 0.1, 0.1, 0.1], [0.6, 0, 0.2, 0.2], [0, 1, 0, 0]], atol=1e-9
    )
    assert times.shares["idle"] == pytest.approx(6 / 20)
    assert list(times.learner_shares.values()) == pytest.approx([0.2, 0.1, 0.1, 0.6])
    assert times.learner_waits.tolist() == [4]
    assert times.imbalance == pytest.approx(1.5)


def test_a_run_that_changed_sampler_keeps_its_earlier_workers_time(tmp_path):
    events = [{"kind": "start", "at_s": 6}, {"kind": "join", "at_s": 6, "worker": 1}]
    times = Times(stored(tmp_path, [ran(0, 0, 3), ran(1, 6, 10)], [], events, staleness=0))
    assert [(w.service_s, w.shares["busy"]) for w in times.workers] == [(6, 0.5), (4, 1)]


def test_the_embedded_sampler_is_not_busy_in_the_learners_turn(tmp_path):
    times = Times(stored(tmp_path, [ran(0, 0, 10)], [(7, 3, 0)], sampler="embedded", staleness=0))
    assert (times.shares["busy"], times.shares["learner's turn"]) == pytest.approx((0.7, 0.3))


def test_tokens_go_to_the_fate_of_their_chain(tmp_path):
    failed = {"decision": "retry", "reason": "failed"}
    rounds = [
        *({"chain": 0} | failed, {"chain": 1} | failed, {"chain": 2} | failed),
        {"chain": 0, "round": 1, "version": 1} | failed,
        {"chain": 0, "round": 2, "version": 5, "lengths": [10, 20]},
        {"chain": 1, "round": 1, "decision": "give_up", "reason": "failed", "prompt": 7},
        {"chain": 3, "decision": "filter", "reason": "solved"},
        {"chain": 4, "decision": "give_up", "reason": "void"},
    ]
    assert tokens.fates(run := stored(tmp_path, rounds)) == {
        "in groups": 0.4,
        "aged out": 0.1,
        "solved": 0.1,
        "chains still going": 0.1,
        "chains that gave up": 0.2,
        "void": 0.1,
    }
    assert [row[:6] for row in tokens.costliest(run.rounds)] == [
        *(("0", "90", "90.0%", "5", "7", "1"), ("7", "10", "10.0%", "0", "1", "0"))
    ]


def test_chain_lengths_follow_the_closed_form_of_the_fitted_rates(lab):
    def script(round_):
        return scripted.chance([0, 0.1, 0.6][sum(round_.prompt) % 3])(round_)

    lab.play(script, 999, retry_prob=0.8, prompts_per_batch=64, steps=12)
    tail = tokens.tail(Stored(lab.out))
    assert tail.retry_share == pytest.approx(0.8, abs=0.02)
    assert tail.measured[:8] == pytest.approx(tail.predicted[:8], abs=0.025)
    assert tail.predicted.sum() == pytest.approx((5 + 2.105 + 1.021) / 3, rel=0.08)


FULL = [ran(0, second, second + 1) for second in range(100)]
GAPPY = FULL[::2]
GIVEN_UP = {"decision": "give_up", "reason": "failed", "round": 1}


@pytest.mark.parametrize(
    ("rounds", "steps", "settings", "advice"),
    [
        (GAPPY, [(99, 1, 0)], {"staleness": 0}, "set --staleness 1"),
        (GAPPY, [(99, 1, 0)], {}, "too few to go round"),
        (GAPPY, [(99, 1, 0)], {"sampler": "embedded"}, "scored and judged"),
        (GAPPY, [(99, 95, 0)], {}, "learner is the bottleneck"),
        (FULL, [(99, 95, 0)], {}, "learner is the bottleneck"),
        (FULL, [(60, 1, 30)], {}, "weight sync"),
        (FULL, [(90, 70, 0)], {"sampler": "embedded"}, "learner is the bottleneck"),
        ([line | GIVEN_UP for line in FULL], [], {"retry_prob": 0.9}, "lower --retry-prob"),
        ([line | {"decision": "filter", "reason": "solved"} for line in FULL], [], {}, "solved"),
        (FULL, [(50, 1, 0)], {}, "add workers"),
    ],
)
def test_the_bottleneck_is_named(tmp_path, rounds, steps, settings, advice):
    run = stored(tmp_path, rounds, steps, **settings)
    assert advice in bottleneck(Times(run), tokens.fates(run))


def test_a_slow_reward_is_found_in_a_real_run(lab, capsys):
    slow = "import time\ndef digits(completions):\n    time.sleep(0.05)\n    return [1, 0, 0, 0]"
    lab.reward.write_text(slow)
    lab.train(steps=6)
    main([str(lab.out)])
    assert "raise --reward-workers" in capsys.readouterr().out.splitlines()[-1]


def test_the_trace_has_every_round_on_tracks_that_do_not_overlap(lab):
    lab.train(steps=3, eval_every=2, save_every=2)
    lab.train(steps=5, eval_every=2, save_every=2, resume=True)
    with (lab.out / "rounds.jsonl").open("a") as file:
        file.write('{"step": 6, "cha')  # as in a live run
    main([str(lab.out)])
    tracks = defaultdict(list)
    for event in json.loads((lab.out / "profile.trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
    slices = [event for track in tracks.values() for event in track]
    assert sum("args" in event for event in slices) == len(Stored(lab.out).rounds) > 20
    assert [event["name"] for event in slices].count("step") == 5
    assert {"evaluation", "save"} <= {event["name"] for event in slices}
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))


def test_a_run_of_format_1_is_profiled_and_an_empty_one_refused(tmp_path, capsys):
    main([str(shutil.copytree(Path(__file__).parents[1] / "cases/format-1/run", tmp_path / "old"))])
    assert "3 steps" in capsys.readouterr().out
    with pytest.raises(NguError, match="no round yet"):
        main([str(stored(tmp_path / "new", []).folder)])


def test_gpus_are_read_through_nvml_and_a_missing_figure_is_left_out(monkeypatch):
    """pynvml itself runs. Only the driver's library is a stand-in."""

    def function(name):
        def call(*arguments):
            out = getattr(arguments[-1], "_obj", None) if arguments else None
            if "GetCount" in name:
                out.value = 2
            elif "Utilization" in name:
                out.gpu = 87
            elif "Memory" in name:
                out.used = 61_500_000_000
            return pynvml.NVML_ERROR_NOT_SUPPORTED if "Power" in name else pynvml.NVML_SUCCESS

        return call

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", function)
    monkeypatch.setattr(gpus, "EVERY_S", 0.001)
    seen, arrived = [], threading.Event()
    with gpus.watching_gpus(lambda readings: (seen.append(readings), arrived.set())):
        assert arrived.wait(30)
    assert seen[0] == [{"gpu": n, "utilisation": 0.87, "memory_gb": 61.5} for n in (0, 1)]


def test_a_missing_driver_is_not_blamed_for_a_later_error(monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", missing)
    with pytest.raises(KeyError) as caught, gpus.watching_gpus(print):
        raise KeyError
    assert caught.value.__context__ is None


@pytest.mark.browser
def test_the_page_in_a_browser(tmp_path, capsys):
    run = stored(tmp_path, [line | GIVEN_UP | {"text": HOSTILE} for line in FULL], [(50, 5, 1)])
    readings = [{"at_s": at, "gpu": 3, "utilisation": 0.5, "power_w": 600} for at in range(9)]
    (tmp_path / "gpus.jsonl").write_text("".join(json.dumps(line) + "\n" for line in readings))
    main([str(run.folder)])
    assert "\x1b" not in capsys.readouterr().out
    with showing(tmp_path / "profile.html") as browser:
        text = browser.find_element("tag name", "body").text
        assert "GPU 3 50 - 600" in text and "<script>" in text
        assert len(browser.find_elements("tag name", "img")) == 4
