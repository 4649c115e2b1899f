"""What surrounds the loop: start-up, the run folder, checkpoints and the display."""
