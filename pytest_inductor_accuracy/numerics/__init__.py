"""The rule for one tensor, the sources of noise, and arithmetic in fp64."""
