"""The bottleneck in a sentence, and the setting to change."""

from ngu.analysis.times import Times

NOTABLE = 0.15  # of the time
WASTEFUL = 0.5  # of the tokens
WASTE = {  # by fate
    "chains that gave up": "chains that give up",
    "aged out": "samples that age out",
    "solved": "solved prompts",
    "void": "void rounds",
}


def bottleneck(times: Times, fates: dict[str, float]) -> str:
    return _lost_time(times) or _slow_learner(times) or _slow_sampling(times, fates)


def _lost_time(times: Times) -> str | None:
    """The largest share of time in which nothing is generated, if it is notable."""
    config, idle, sync = times.run.config, times.shares["idle"], times.shares["sync"]
    pauses, rewards = times.learner_shares["evaluation and saving"], times.reward_wait_share
    if max(idle, sync, pauses) < NOTABLE:
        return None
    if pauses >= max(idle, sync):
        return (
            f"Evaluating and saving take {pauses:.0%} of the run: raise --eval-every and "
            "--save-every, or lower --eval-samples."
        )
    if sync >= idle:
        return (
            f"Workers are paused for weight sync {sync:.0%} of the time: raise "
            "--prompts-per-batch, for fewer and larger steps."
        )
    if rewards > NOTABLE:
        flags = "--reward-workers" if times.overlaps else "--reward-workers and --reward-overlap"
        return f"The loop waits for rewards {rewards:.0%} of the time: raise {flags}."
    if not times.overlaps:
        return (
            f"The sampler stands still {idle:.0%} of the time while rounds are scored and judged: "
            "raise --staleness and --reward-overlap."
        )
    if config.staleness == 0:
        return (
            f"Workers are idle {idle:.0%} of the time, as each synchronous batch waits for its "
            "longest chain and then for the learner: set --staleness 1."
        )
    return _slow_learner(times) or (
        f"Workers are idle {idle:.0%} of the time, as {config.outstanding_rounds} outstanding "
        "rounds are too few to go round: raise --staleness."
    )


def _slow_learner(times: Times) -> str | None:
    """Its workers need not be idle: one long round keeps a starved worker busy."""
    shares = times.learner_shares
    is_full = shares["waiting"] < NOTABLE
    if not (is_full if times.overlaps else shares["learning"] > times.shares["busy"]):
        return None
    return (
        f"The learner is the bottleneck, at work {shares['learning']:.0%} of the time: give it "
        "more GPUs with torchrun's --nproc-per-node, or set --lora-rank."
    )


def _slow_sampling(times: Times, fates: dict[str, float]) -> str:
    config, start = times.run.config, "Sampling is the bottleneck"
    settled = max(1 - fates["chains still going"], 1e-9)
    waste = {name: fates[name] / settled for name in WASTE}
    if sum(waste.values()) > WASTEFUL:
        worst = max(waste, key=lambda name: waste[name])
        what, change = WASTE[worst], _change(times, worst)
        return f"{start}, and {waste[worst]:.0%} of its tokens go to {what}: {change}."
    if config.staleness == 0:
        return f"{start}, and each batch thins out to its longest chain: set --staleness 1."
    more = "add workers with --vllm-gpus" if times.overlaps else "add GPUs with --sampler vllm"
    return f"{start}, and most of it is trained on: {more}, or raise --staleness to fill them."


def _change(times: Times, fate: str) -> str:
    p = times.run.config.retry_prob
    if fate == "void":
        is_late = times.run.column("too_late").sum() > times.run.column("void").sum() / 2
        return "raise --max-lag" if is_late else "mend the reward, or raise --reward-timeout-s"
    if fate == "aged out":
        return "raise --max-age"
    if fate == "solved":
        return "use harder --data" if p else "set --retry-prob auto, or use harder --data"
    return "use easier --data" if p in (0, "auto") else "lower --retry-prob, or set it to auto"
