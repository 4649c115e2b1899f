"""Training through real vLLM servers. Run these with `make test-vllm`."""

import copy
import json
import os
import signal
import time

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from ngu import NguError
from ngu.errors import Interrupted
from ngu.evaluate.__main__ import main as evaluate_main
from ngu.learner.learner import Learner
from ngu.model.tree import Tree
from ngu.rollout import derive_seed
from ngu.workers import channel
from ngu.workers.client import Client
from tests import runs, tiny
from tests.audit import audit
from tests.processes import started_here
from tests.scripted import lines
from tests.workers.servers import DEVICE, EXTRA, ON_GPUS, PROGRAM, Server

pytestmark = pytest.mark.vllm
SIZES = {"hidden_size": 64, "head_dim": 32, "tie_word_embeddings": True, "initializer_range": 0.05}
TOLERANCE = 2e-3 if ON_GPUS else 1e-4  # vLLM's GPU attention multiplies fp32 as TF32


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    """A checkpoint of ours, which also ships sampling settings that must not act (pitfall 7)."""
    root = tmp_path_factory.mktemp("model")
    model = tiny.save(root / "first", **SIZES)
    shipped = {"do_sample": True, "top_k": 1, "top_p": 0.8, "temperature": 0.1, "eos_token_id": 0}
    (root / "first/generation_config.json").write_text(json.dumps(shipped))
    lab = runs.Lab(model, root, None)
    runs.finish(lab.start(launcher=runs.torchrun(2), steps=1))
    return str(lab.out / "checkpoint-1")


@pytest.fixture(scope="module")
def pair(tiny_folder, tmp_path_factory):
    servers = [Server(tiny_folder, tmp_path_factory.mktemp("log") / "log") for _ in "ab"]
    yield servers
    for server in servers:
        server.close()


@pytest.fixture
def servers(pair):
    for action in (Server.start, Server.wait):
        for server in pair:
            action(server)
    return pair


def using(*servers, **settings):
    urls = [server.url for server in servers]
    return {"sampler": "vllm", "device": DEVICE, "vllm_urls": urls} | settings


def own(**settings):
    return using(vllm_program=PROGRAM, vllm_args=EXTRA, vllm_gpus=["1"]) | settings


def assert_whole(lab, steps, outstanding=4):
    assert lab.column("metrics", "step") == list(range(1, steps + 1))
    assert audit(lab.out)["contrast"] == sum(lab.column("metrics", "groups")) == 4 * steps
    runs.assert_no_chain_is_lost(lab.out, outstanding)


def test_pitfall_37_vllm_loads_a_checkpoint_of_two_ranks_as_it_is(servers, tiny_folder):
    parameters = {"max_tokens": 8, "logprobs": 0, "temperature": 1}
    body = {"token_ids": [3, 4, 5], "sampling_params": parameters}
    (choice,) = servers[0].call("/inference/v1/generate", body)["choices"]
    policy = AutoModelForCausalLM.from_pretrained(tiny_folder)
    served = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    assert (tiny.own_logps(policy, [3, 4, 5], choice["token_ids"]) - served).abs().max() < TOLERANCE


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_pitfall_25_26_27_both_workers_match_the_learner_after_each_sync(lab, servers, lora_rank):
    # One long prompt, whose blocks a stale prefix cache would serve.
    rows, gaps = [{"prompt": "1+2=3 " * 20}], []

    def check(learner, groups):
        for item in groups:
            for sample in (member.sample for member in item.group.members):
                logps = own_logps(learner, item.prompt, sample.tokens)
                gaps.append((logps - torch.tensor(sample.logps)).abs().max().item())
        return step(learner, groups)

    def own_logps(learner, prompt, tokens):
        model, ids = learner.model, torch.tensor(prompt + tokens)
        tree = Tree([ids[:-1].numpy()], learner.device)
        with torch.no_grad():
            logits = model(tree.tokens, tree.positions, tree) @ model.head.weight.T
        return (logits.cpu() / 0.7).log_softmax(1).gather(1, ids[1:, None])[-len(tokens) :, 0]

    step = Learner.step
    lab.monkeypatch.setattr(Learner, "step", check)
    lab.train(rows, **using(*servers, staleness=0, lr=3e-3, temperature=0.7, lora_rank=lora_rank))
    assert len(gaps) >= 16 and max(gaps) < TOLERANCE
    assert set(lab.column("rounds", "worker")) == {0, 1}
    assert all(r["version"] == r["step"] - 1 for r in lab.lines("rounds"))


def test_pitfall_28_a_sample_goes_on_through_syncs_with_each_versions_log_probs(lab, servers):
    call, long, policies = Client.call, [], {0: AutoModelForCausalLM.from_pretrained(lab.model)}

    async def lengthen_the_first(client, route, body=None, *rest):
        is_first = "generate" in route and body["sampling_params"]["seed"] == derive_seed(
            0, 0, 0, 0
        )
        if is_first:
            body["sampling_params"] |= {"ignore_eos": True, "stop_token_ids": [], "max_tokens": 300}
        content = await call(client, route, body, *rest)
        if is_first:
            long.append((body["token_ids"], json.loads(content)["choices"][0]))
        return content

    def keep(loop):
        policies[loop.state.version] = copy.deepcopy(loop.learner.model.original).cpu()
        while loop.state.version == 3 and not long:
            time.sleep(0.05)

    lab.monkeypatch.setattr(Client, "call", lengthen_the_first)
    lab.after("finish_step", keep)
    lab.train(**using(servers[0], lr=3e-3))
    [(prompt, choice)] = long
    served = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
    assert len(served) == 300 and len(choice["weight_versions"]) > 1
    for span in choice["weight_versions"]:
        policy = policies[int(span["version"].rpartition("-")[2])]
        gaps = tiny.own_logps(policy, prompt, choice["token_ids"]) - served
        assert gaps[span["start"] : span["end"]].abs().max() < TOLERANCE


def test_pitfall_08_workers_and_rounds_draw_different_samples(lab, servers):
    def drawn(name, seed):
        def never(completions, completion_ids, **kwargs):
            with open(lab_root / f"{name}.txt", "a") as file:
                file.writelines(f"{ids}\n" for ids in completion_ids if len(ids) > 7)
            return [0.0] * len(completions)

        settings = using(*servers, out=lab.root / name, seed=seed, max_batch_rounds=6)
        with pytest.raises(NguError, match="100% failed"):
            lab.train([{"prompt": "1+1="}], never, **settings | {"max_new_tokens": 32})
        return (lab.root / f"{name}.txt").read_text().splitlines()

    lab_root = lab.root
    samples = drawn("a", 0) + drawn("b", 1)
    assert len(set(samples)) == len(samples) > 48


def test_reward_rises_while_workers_generate_through_the_steps(lab, servers):
    lab.after("step", lambda learner: time.sleep(0.1), Learner)
    judged_during_a_step = []
    lab.after("consume", lambda loop: judged_during_a_step.append(loop.step is not None))
    lab.train(**using(*servers, steps=25, lr=3e-3, staleness=2, eval_every=10, eval_samples=16))
    first, *_, last = lab.column("eval", "pass@1")
    assert last > first + 0.25
    assert any(judged_during_a_step) and max(lab.column("metrics", "mean_lag")) > 0
    assert_whole(lab, 25, outstanding=8)


def test_pitfall_34_two_runs_at_once_keep_to_their_own_workers(lab, servers):
    outs = [lab.root / name for name in "ab"]
    for process in [
        lab.start(**using(servers[i], out=out, seed=i, staleness=0, steps=10))
        for i, out in enumerate(outs)
    ]:
        runs.finish(process)
    assert all(line["logp_gap"] < TOLERANCE for out in outs for line in lines(out, "metrics"))


def test_pitfall_35_resuming_loses_no_chain_on_either_sampler(lab, servers):
    stops = [2, 5]
    lab.after(
        "start_step",
        lambda loop: loop.state.version in stops and signal.raise_signal(signal.SIGINT),
    )
    settings = using(*servers, steps=8, staleness=2)
    with pytest.raises(Interrupted):
        lab.train(**settings)
    with pytest.raises(Interrupted):
        lab.train(**settings | {"resume": True, "sampler": "embedded"})
    lab.train(**settings, resume=True)
    assert_whole(lab, 8, outstanding=8)


@pytest.mark.skipif(ON_GPUS, reason="two ranks would need the servers' GPU")
def test_a_checkpoint_is_evaluated_on_workers_with_its_own_sampling(lab, servers):
    """So narrow a nucleus is greedy, and so both samplers must draw the same."""
    checkpoint, outcomes = lab.train(steps=3, lr=0.03), []
    lab.reward.write_text(
        "def digits(completion_ids): return [sum(t) / 999 for t in completion_ids]"
    )
    flags = [
        str(checkpoint),
        f"--data={lab.data}",
        "--samples=40",
        "--top-p=0.01",
        "--dtype=float32",
    ]
    for sampler in ([], ["--sampler=vllm", "--vllm-urls", *(server.url for server in servers)]):
        evaluate_main([*flags, f"--out={lab.root / 'scores'}", *sampler])
        outcomes.append(json.loads((lab.root / "scores").read_text())["outcomes"])
    assert sum(a == b for a, b in zip(*outcomes, strict=True)) >= 39  # a near tie may flip
    assert len({outcome["reward"] for outcome in outcomes[0]}) > 1


def test_a_worker_joins_and_another_leaves_by_the_roster(lab, servers):
    (roster := lab.root / "roster").write_text(servers[0].url)

    def swap(loop):
        roster.write_text(servers[1].url)
        if [worker.serving for worker in loop.sampler.fleet.workers] == [False, True]:
            raise Interrupted(signal.SIGINT)

    lab.after("finish_step", swap)
    with pytest.raises(Interrupted):
        lab.train(**using(vllm_roster=roster, steps=999))
    assert set(lab.column("rounds", "worker")) == {0, 1} and audit(lab.out)["contrast"]
    runs.assert_no_chain_is_lost(lab.out, 4)


def test_two_ranks_sync_two_workers(lab, servers):
    runs.finish(lab.start(launcher=runs.torchrun(2), **using(*servers, staleness=0, lora_rank=2)))
    assert max(lab.column("metrics", "logp_gap")) < TOLERANCE


def test_pitfall_32_a_hung_worker_gives_its_rounds_back_and_rejoins(lab, servers, capsys):
    def interfere(loop):
        fleet = loop.sampler.fleet
        if loop.state.version == 1:
            servers[1].signal(signal.SIGSTOP)
        if loop.state.version == 3:
            assert not fleet.workers[1].serving
            servers[1].signal(signal.SIGCONT)
            while not fleet.workers[1].reachable:
                time.sleep(0.1)

    lab.after("finish_step", interfere)
    lab.train(**using(*servers, steps=6, staleness=0, worker_timeout_s=4))
    workers = [{r["worker"] for r in lab.lines("rounds") if r["step"] == s} for s in (1, 2, 3, 6)]
    assert workers == [{0, 1}, {0}, {0}, {0, 1}]
    assert max(lab.column("metrics", "logp_gap")) < TOLERANCE
    assert "worker 1" in capsys.readouterr().out.partition("out of service")[0]
    runs.assert_no_chain_is_lost(lab.out, 0)


def test_a_worker_that_answers_but_cannot_load_takes_no_other_with_it(lab, servers):
    call, broken = Client.call, []

    def misnamed(client, route, body=None, *rest):
        if route == "/update_weights" and client.address in broken:
            first, *others = body["update_info"]["layout"]
            body = {"update_info": {"layout": [[("x", *first[0][1:]), *first[1:]], *others]}}
        return call(client, route, body, *rest)

    lab.monkeypatch.setattr(Client, "call", misnamed)
    lab.after("finish_step", lambda loop: broken.append(servers[0].url))
    lab.train(**using(*servers, staleness=0, lr=3e-3, worker_timeout_s=10))
    assert {r["worker"] for r in lab.lines("rounds") if r["step"] > 2} == {1}
    assert max(lab.column("metrics", "logp_gap")) < TOLERANCE
    assert servers[0].call("/is_paused")["is_paused"]


def test_a_worker_that_is_back_takes_over_from_the_last_one_at_once(lab, servers):
    def interfere(loop):
        sampler = loop.sampler
        if loop.state.version == 1:
            for worker in sampler.fleet.workers:
                sampler._loop.call_soon_threadsafe(sampler.fleet.drop, worker, "a test")
                while worker.serving or not worker.reachable:
                    time.sleep(0.05)

    lab.after("finish_step", interfere)
    lab.train(**using(*servers))
    assert_whole(lab, 4)


def test_pitfall_32_a_worker_dies_in_mid_sync_and_then_the_last_one(lab, servers):
    lab.monkeypatch.setitem(channel.BUCKET_BYTES, DEVICE, 30_000)
    buckets, broadcast = [], channel.Channel._broadcast

    def dying(self, buffer):
        if buckets and buckets.pop():
            servers[0].close()
        return broadcast(self, buffer)

    def interfere(loop):
        if loop.state.version == 1:
            buckets.extend([True, False, False])
        if loop.state.version == 4:
            servers[1].close()

    lab.monkeypatch.setattr(channel.Channel, "_broadcast", dying)
    lab.after("finish_step", interfere)
    with pytest.raises(NguError, match=r"no vLLM worker is left.*worker 0.*worker 1"):
        lab.train(**using(*servers, steps=9, staleness=0, lr=3e-3, worker_timeout_s=10))
    assert {r["worker"] for r in lab.lines("rounds") if r["step"] > 2} == {1}
    gaps = lab.column("metrics", "logp_gap")
    assert len(gaps) == 4 and max(gaps) < TOLERANCE  # the survivor's torn weights were never served
    assert (lab.out / "checkpoint-4").is_dir()


@pytest.mark.skipif(ON_GPUS, reason="two workers of our own would need a GPU each")
def test_pitfall_32_our_own_worker_killed_in_mid_generation_is_started_again(lab):
    killed = []

    def kill(loop):
        worker = loop.sampler.fleet.workers[0]
        if loop.state.version >= 1 and worker.tasks and not killed:
            killed.append(started_here())
            worker.server.process.kill()

    def wait(loop):
        while loop.state.version == 4 and not loop.sampler.fleet.workers[0].reachable:
            time.sleep(0.1)

    lab.after("generate", kill)
    lab.after("finish_step", wait)
    lab.train(**own(vllm_gpus=["0", "1"], steps=9, max_new_tokens=32))
    assert any(r["worker"] == 0 and r["version"] >= 5 for r in lab.lines("rounds"))
    assert_whole(lab, 9)
    runs.assert_all_end(killed[0])


def test_a_worker_with_other_log_probs_is_refused_at_start_up(lab):
    with pytest.raises(NguError, match=r"log-probs are .* from the learner's"):
        lab.train(**own(temperature=0.5, vllm_args=f"{EXTRA} --logprobs-mode raw_logprobs"))
    lab.train(steps=1)  # its log does not make the folder a run


def test_pitfall_33_no_worker_outlives_a_killed_trainer(lab):
    process = lab.start(**own(steps=10**6, lr=0))
    lab.wait_for_steps(1, process)
    family = psutil.Process(process.pid).children(recursive=True)
    listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert all(c.laddr.ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1") for c in listening), listening
    paths = {c.laddr for p in family for c in p.net_connections("unix") if c.laddr.startswith("/")}
    process.kill()
    process.communicate()
    runs.assert_all_end(family)
    assert len(paths) > 1 and not any(map(os.path.exists, paths)), paths
