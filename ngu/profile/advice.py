"""The bottleneck in a sentence, and the setting to change."""

from ngu.profile.times import Times

NOTABLE = 0.15  # of the time
WASTEFUL = 0.4  # of the tokens


def bottleneck(times: Times, fates: dict[str, float]) -> str:
    config, workers, learner = times.run.config, times.shares, times.learner_shares
    idle, rewards = workers["idle"], times.reward_wait_share
    lost = fates["chains that gave up"] + fates["aged out"]
    pauses = learner["evaluation and saving"]
    is_retrying = bool((times.run.rounds["round"] > 0).any())

    # Time in which nothing is generated comes first, and the largest such loss is named.
    losses = {
        f"Evaluating and saving take {pauses:.0%} of the run: raise --eval-every and "
        "--save-every, or lower --eval-samples.": pauses,
        f"Workers are paused for weight sync {workers['sync']:.0%} of the time: raise "
        "--prompts-per-batch, for fewer and larger steps.": workers["sync"],
    }
    if rewards > NOTABLE and idle > NOTABLE:
        flags = "--reward-workers" if times.overlaps else "--reward-workers and --reward-overlap"
        losses[f"The loop waits for rewards {rewards:.0%} of the time: raise {flags}."] = idle
    elif config.staleness == 0:
        losses[
            f"Workers are idle {idle:.0%} of the time, as each synchronous batch waits for its "
            "longest chain and then for the learner: set --staleness 1."
        ] = idle
    elif times.overlaps and learner["waiting"] < NOTABLE:
        losses[
            f"The learner is the bottleneck, and workers are idle {idle:.0%} of the time: move "
            "GPUs to it with torchrun's --nproc-per-node."
        ] = idle
    else:
        losses[
            f"Workers are idle {idle:.0%} of the time, as {config.outstanding_rounds} outstanding "
            f"rounds are too few to go round: raise --staleness."
        ] = idle
    if losses[worst := max(losses, key=lambda sentence: losses[sentence])] > NOTABLE:
        return worst

    if (turns := workers.get("learner's turn", 0)) > workers["busy"]:
        return (
            f"The learner is the bottleneck, with {turns:.0%} of the time: add GPUs with "
            "torchrun's --nproc-per-node, or set --lora-rank."
        )
    start = "Sampling is the bottleneck"
    if fates["void"] > WASTEFUL:
        cause = "raise --max-lag" if config.max_lag is not None else "raise --reward-timeout-s"
        return (
            f"{start}, and {fates['void']:.0%} of its tokens are void: {cause}, or mend the reward."
        )
    if lost > WASTEFUL and is_retrying:
        change = "lower --retry-prob, or set it to auto"
        if fates["aged out"] > fates["chains that gave up"]:
            change = "raise --max-age"
        return (
            f"{start}, and {lost:.0%} of its tokens go to chains that give up or age out: {change}."
        )
    if lost > WASTEFUL:
        return f"{start}, and {lost:.0%} of its tokens go to failed prompts: use easier --data."
    if (solved := fates["solved"]) > WASTEFUL:
        change = (
            "use harder --data" if is_retrying else "set --retry-prob auto, or use harder --data"
        )
        return f"{start}, and {solved:.0%} of its tokens go to solved prompts: {change}."
    if config.staleness == 0:
        return f"{start}, and each batch thins out to its longest chain: set --staleness 1."
    more = "add workers with --vllm-gpus" if times.overlaps else "add GPUs with --sampler vllm"
    return (
        f"{start}, and little of it is wasted: {more}, or raise --staleness to decode more at once."
    )
