"""The whole algorithm: asynchronous RL on verifiable rewards, with Never Give Up sampling.

    prompts -> queue -> sampler -> rewards -> chain rule -> groups -> batch -> learner
                 ^         ^                       |                              |
                 +---------|------- retry ---------+                              |
                           +------------------ weights, applied in flight --------+

A *round* is K samples of one prompt, and a *chain* is all the rounds of one visit to that prompt.
A round with mixed rewards becomes a group to train on, as in GRPO. One that is all correct is
dropped. One that is all wrong is retried with probability p, and when a retry succeeds it is
trained on together with the chain's recent failures. So easy prompts cost K samples, and hard ones
get up to K / (1 - p) on average. With p = 0 this loop is GRPO; with S = 0 it is synchronous.

The loss is  -w * advantage * logp,  averaged over the batch's response tokens. The capped
importance weight w corrects for tokens that older weights drew.

    python -m ngu.train                                    # the quickstart
    python -m ngu.train --model MODEL --data FILE --out RUN
    torchrun --nproc-per-node 4 -m ngu.train --sampler vllm ...    # 4 GPUs learn, the rest generate
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ngu._queue import PromptQueue
from ngu.batch import Batch
from ngu.chain import Chain, Verdict, is_binary, judge, recent_failures
from ngu.config import Config
from ngu.errors import Interrupted, NguError, SaveFailed
from ngu.evaluate import evaluate
from ngu.problem import Problem
from ngu.rewards import Scores
from ngu.rollout import SEED_BITS, Round, Sample, derive_seed
from ngu.run import cli
from ngu.run.inputs import Objects, dry_run
from ngu.run.run import Run
from ngu.run.startup import open_run
from ngu.state import State
from ngu.tally import Tally

if TYPE_CHECKING:
    import numpy as np

RewardFunction = Callable[..., Any]


def train(
    config: Config,
    dataset: Any = None,
    reward_funcs: RewardFunction | Sequence[RewardFunction | str] | None = None,
    eval_dataset: Any = None,
) -> Path | None:
    """Train, and return the final checkpoint (None after a dry run, and on all ranks but one).

    The other arguments take the place of `config.data`, `config.reward` and `config.eval_data`.
    """
    objects = Objects(dataset, reward_funcs, eval_dataset)
    if config.dry_run:
        dry_run(config, objects)
        return None
    with open_run(config, objects) as run:
        return Loop(run).train() if run else None


class Loop:
    """One thread owns everything here, and hands the slow work out.

    Rewards run in other processes. With vLLM, so does generation, and the learner's step runs on a
    thread while the next batch is assembled. The embedded sampler instead takes turns with the
    learner. No decision then depends on a clock, so a run can be repeated.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.config, self.record = run, run.config, run.record
        self.sampler, self.learner = run.sampler, run.learner
        self.state: State = run.state
        self.queue = PromptQueue(self.config.outstanding_rounds)
        self.scores: dict[Round, Future[Scores]] = {}
        # Each live chain's problem is kept, since reading one tokenises it.
        self.problems = {chain_id: self.draw_problem(chain_id) for chain_id in self.state.chains}
        self.step: Future[dict[str, float]] | None = None  # on the first of `state.closed`

        # A resumed run has rounds at every stage. Put each back where it was.
        for _, round_ in self.state.scoring:
            self.score(round_)
        begun = {round_.chain for round_ in (*self.scores, *self.sampler.rounds)}
        for chain_id, chain in self.state.chains.items():
            if chain_id not in begun:
                self.request(chain_id, chain)

    def train(self) -> Path:
        config, state = self.config, self.state
        try:
            self.evaluate_if_due()
            self.record.start_clock()
            while not self.is_over():
                self.run.stop.check()
                if state.closed and not self.step:
                    self.start_step()
                if self.step and self.step.done():
                    self.finish_step()
                    if self.is_due(config.save_every):
                        self.run.save()
                    self.evaluate_if_due()
                else:
                    self.act()
        except SaveFailed:
            raise
        except (Interrupted, NguError):  # both are raised only where the state is whole
            if self.step:
                self.finish_step()
            self.run.save_on_the_way_out()
            raise
        return self.run.finish()

    # The actor: request, generate, score, judge.

    def act(self) -> None:
        """Judge one round, or else generate for one turn."""
        config, state = self.config, self.state
        # The actor may run S batches ahead of the learner. S = 0 makes it wait for each step.
        may_assemble = len(state.closed) <= config.staleness and state.target < config.steps
        if may_assemble and not state.chains:
            for _ in range(config.outstanding_rounds):
                self.start_chain()
        if not (may_assemble and self.is_time_to_judge()):
            self.generate()
            return

        # Each consumed round is replaced by one request, so S x N stay outstanding.
        chain_ended = self.consume()
        if chain_ended and config.staleness > 0:
            self.start_chain()
        if self.is_batch_complete():
            self.close_batch()
        self.stop_if_barren()

    def is_batch_complete(self) -> bool:
        if self.config.staleness == 0:  # its N chains run to their ends, under one set of weights
            return not self.state.chains
        return self.state.batch.is_full(self.config)

    def close_batch(self) -> None:
        """Chains, and rounds in flight, outlive their batch."""
        state = self.state
        if state.batch.groups:
            state.closed.append(state.batch)
            state.batch = Batch()
        else:  # no step, and so no new version
            state.batch = Batch(tally=state.batch.tally)

    def start_chain(self) -> None:
        chain_id = self.state.next_chain
        self.problems[chain_id] = self.draw_problem(chain_id)
        self.request(chain_id, Chain())
        self.state.next_chain += 1

    def request(self, chain_id: int, chain: Chain[Sample]) -> None:
        """Ask for a chain's next round. A retry goes to the back of the queue like any other."""
        self.state.chains[chain_id] = chain
        self.queue.put(chain_id, chain.rounds, self.state.version)

    def draw_problem(self, chain_id: int) -> Problem:
        """Chains are numbered through the whole run, and the data is reshuffled each epoch."""
        data = self.run.data.train
        epoch, place = divmod(chain_id, len(data))
        return data[shuffled(self.config.seed, epoch, len(data))[place]]

    def next_round(self) -> Round | None:
        """The sampler calls this whenever it has room, from any thread."""
        request = self.queue.get(timeout_s=0)
        if request is None:
            return None
        problem, size = self.problems[request.chain], self.config.samples_per_round
        if self.config.curriculum and self.run.difficulty:
            size = self.run.difficulty.curriculum_samples(problem.key)
        # Every sample has its own seed. Otherwise a retry would repeat its failures.
        samples = [
            Sample(derive_seed(self.config.seed, request.chain, request.round, index))
            for index in range(size)
        ]
        prompt = [int(token) for token in problem.tokens]
        return Round(request.chain, request.round, prompt, samples, queued_s=request.queued_s)

    def generate(self) -> None:
        self.state.turns += 1
        for round_ in self.sampler.turn(self.next_round):
            self.state.scoring.append((self.state.turns, round_))
            self.score(round_)

    def score(self, round_: Round) -> None:
        self.scores[round_] = self.run.score(self.problems[round_.chain], round_)

    def is_time_to_judge(self) -> bool:
        """Rounds are judged in the order that they finished, a fixed number of turns later.

        Scoring thus overlaps decoding, yet a slow reward changes no result.
        """
        if not self.state.scoring:
            return False
        waited = self.state.turns - self.state.scoring[0][0]
        return waited >= self.config.reward_overlap or not self.sampler.rounds

    def consume(self) -> bool:
        """Judge the oldest finished round. Returns whether that ended its chain."""
        config, state = self.config, self.state
        _, round_ = state.scoring[0]
        scores = self.run.wait_for(self.scores[round_])
        if config.advantage == "ada_seq" and not is_binary(scores.rewards):
            raise NguError(f"--advantage ada_seq needs rewards of 0 or 1, not {scores.rewards}")
        state.scoring.popleft()
        del self.scores[round_]

        lag = state.target - round_.version
        verdict = self.judge(round_, scores, lag)
        state.failed_share = recent_failures(state.failed_share, verdict)

        state.batch.add(config, round_, verdict)
        self.account(round_, scores, verdict, lag)
        if verdict.decision == "retry":
            self.request(round_.chain, verdict.chain)
            return False
        del self.problems[round_.chain]
        return True

    def judge(self, round_: Round, scores: Scores, lag: int) -> Verdict[Sample]:
        """A failed reward says nothing of the samples: it voids the round instead of scoring 0."""
        config, chain = self.config, self.state.chains.pop(round_.chain)
        is_late = config.max_lag is not None and lag > config.max_lag
        rewards = scores.rewards
        if is_late or scores.error is not None:
            rewards = [None] * len(round_.samples)
        coin = derive_seed(config.seed, round_.chain, round_.number, "coin") / 2**SEED_BITS
        failed_share = self.state.failed_share  # from which `--retry-prob auto` takes its p
        return judge(config, chain, round_.samples, rewards, round_.version, coin, failed_share)

    def account(self, round_: Round, scores: Scores, verdict: Verdict[Sample], lag: int) -> None:
        state, problem = self.state, self.problems[round_.chain]
        state.batch.tally.add(round_, scores, verdict, lag)
        if bucket := self.bucket_of(problem):
            state.batch.tally.add_to(bucket, round_, verdict)
        if verdict.group:
            state.since_group = Tally()
        else:
            state.since_group.add(round_, scores, verdict, lag)
        self.record.round(problem, round_, scores, verdict)
        if state.batch.tally.rounds == 1:  # one round a step, for people to read
            self.record.completions(problem, self.run.texts(round_), scores)

    def bucket_of(self, problem: Problem) -> str | None:
        """Batches' composition is logged by difficulty, or else by the data's own labels."""
        if self.run.difficulty:
            return self.run.difficulty.quartiles.get(problem.key)
        return problem.label

    def stop_if_barren(self) -> None:
        """Refill would otherwise spin for ever on data that is all solved, or all hopeless."""
        barren = self.state.since_group
        if barren.rounds >= 3 * self.config.round_limit:
            self.state.since_group = Tally()  # a resumed run gets a fresh chance
            raise NguError(barren.diagnosis())

    # The learner: one step for each batch, and each batch once.

    def start_step(self) -> None:
        groups, version = self.state.closed[0].groups, self.state.version + 1

        def learn() -> dict[str, float]:
            started_s = time.monotonic()
            # Sequences that are under way go on under the new weights. Each token keeps the
            # log-prob that it was drawn with, which is all that the importance weight needs.
            with self.sampler.new_weights(version):
                metrics = self.learner.step(groups)
                learnt_s = time.monotonic()
            times = {"learner_s": learnt_s - started_s, "sync_s": time.monotonic() - learnt_s}
            return metrics | times

        self.step = self.run.start(learn)

    def finish_step(self) -> None:
        assert self.step
        state, metrics, self.step = self.state, self.step.result(), None
        batch = state.closed.popleft()
        state.version += 1
        if not math.isfinite(metrics["grad_norm"]):
            message = f"Step {state.version} changed nothing: its gradient was not finite."
            self.run.display.warn("gradient", message)

        members = [member for item in batch.groups for member in item.group.members]
        state.sampled_tokens += batch.tally.tokens
        state.trained_tokens += sum(len(member.sample.tokens) for member in members)
        metrics |= {"trained_samples": len(members), "reward_wait_s": self.run.waited_s}
        self.run.waited_s = 0.0
        self.record.step(batch.tally, metrics)

    def is_over(self) -> bool:
        budget = self.config.max_sampled_tokens or math.inf
        return self.state.version >= self.config.steps or self.state.sampled_tokens >= budget

    def is_due(self, every: int) -> bool:
        """At every so many steps, if at all, and at the last."""
        return self.is_over() or (every > 0 and self.state.version % every == 0)

    def evaluate_if_due(self) -> None:
        """Training rewards are biased by the retries, so progress is measured apart."""
        wanted = self.config.eval_every > 0 and self.is_due(self.config.eval_every)
        if wanted and self.run.data.eval and not self.record.has_evaluation():
            with self.record.span("evaluation"):
                self.record.evaluation(evaluate(self.run))


@lru_cache(maxsize=8)
def shuffled(seed: int, epoch: int, size: int) -> "np.ndarray":
    import numpy as np  # here, so that --help does not wait for it

    return np.random.default_rng([seed, epoch]).permutation(size)


if __name__ == "__main__":
    cli.run(lambda args: train(cli.parse(args)))
