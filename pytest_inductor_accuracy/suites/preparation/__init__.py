"""What the suites share: calibrated weights, pruned blocks and generated inputs."""
