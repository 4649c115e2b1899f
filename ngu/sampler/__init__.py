"""The embedded sampler: continuous batching over a paged KV cache."""
