"""One model definition for the sampler and the learner. Only their attention differs."""
