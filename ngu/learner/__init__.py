"""The learner: packs groups, computes their gradient and takes the optimiser step."""
