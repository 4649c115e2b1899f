"""Workers that join and leave, on scripted servers."""

import pytest

from ngu import NguError
from ngu.analysis.stored import Stored
from ngu.errors import Interrupted
from tests import runs
from tests import scripted as rows
from tests.audit import audit
from tests.workers import scripted

QUICK = scripted.Script(decode_s=0.001, sequence_s=0, median=10, rates=(0.1, 0.5))


def test_workers_join_and_leave_by_the_roster_and_no_chain_is_lost(lab, monkeypatch, capsys):
    monkeypatch.setattr("ngu.workers.fleet.WATCH_S", 0.02)
    roster, stages = lab.root / "roster", []

    def advance(loop):
        """Each edit waits until the one before has had its effect."""
        serving = {worker.number for worker in loop.sampler.fleet.workers if worker.serving}
        if serving == edits[0][0] and {r.worker for r in loop.sampler.rounds} == serving:
            stages.append(serving)
            if (text := edits.pop(0)[1]) is None:
                raise Interrupted(2)
            roster.write_text(text)

    with scripted.servers(3, QUICK) as (a, b, c), scripted.weightless():
        roster.write_text(f"# workers\n{a}/\n")
        edits = [({0}, f"{a}\n{b}\n{c}"), ({0, 1, 2}, c), ({2}, a), ({0}, None)]
        lab.after("finish_step", advance)
        settings = {"sampler": "vllm", "vllm_roster": roster, "prompts_per_batch": 8, "steps": 3000}
        with pytest.raises(Interrupted):
            lab.train(rows.prompts(99), scripted.starts_with_one, max_new_tokens=40, **settings)
    assert stages == [{0}, {0, 1, 2}, {2}, {0}]
    assert audit(lab.out)["contrast"] > 0
    runs.assert_no_chain_is_lost(lab.out, 8)
    run = Stored(lab.out)
    assert sorted(event["worker"] for event in run.events("join")) == [0, 0, 1, 2]
    assert sorted(event["worker"] for event in run.events("leave")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"), [("", "names no worker"), ("b:80", "begin with http")]
)
def test_a_bad_roster_is_refused_at_the_start(lab, text, message):
    (roster := lab.root / "roster").write_text(text)
    with pytest.raises(NguError, match=message):
        lab.train(sampler="vllm", vllm_roster=roster)


def test_the_last_worker_stays_while_its_replacement_does_not_answer(lab, monkeypatch, capsys):
    monkeypatch.setattr("ngu.workers.fleet.WATCH_S", 0.02)
    with scripted.servers(1, QUICK) as [gone]:
        pass
    roster, steps = lab.root / "roster", []

    def replace_it(loop):
        roster.write_text(gone)
        steps.extend(w for w in loop.sampler.fleet.workers[1:] if "not answered" not in w.cause)
        if len(steps) == 10:
            raise Interrupted(2)

    with scripted.servers(1, QUICK) as [url], scripted.weightless(), pytest.raises(Interrupted):
        roster.write_text(url)
        lab.after("finish_step", replace_it)
        settings = {"sampler": "vllm", "vllm_roster": roster, "steps": 3000}
        lab.train(rows.prompts(99), scripted.starts_with_one, **settings)
    assert capsys.readouterr().out.count("cannot join yet") == 1
