"""Several ranks under torchrun. The first runs the loop, and the others do as it says."""
