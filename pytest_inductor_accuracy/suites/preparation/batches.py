"""The batch sizes of a built-in model's two calls."""

from pytest_inductor_accuracy.core.configuration import Configuration


def batch_sizes(config: Configuration, usual: int) -> tuple[int, int]:
    """A dynamic cell avoids 1, which torch never keeps symbolic. Its second size is odd."""
    first = config.batch_size or usual
    if config.shape == "static" or config.protocol == "upstream":
        return first, first
    if config.batch_size is None:
        first = max(first, 2)
    second = max(3, (first // 2) | 1)
    return first, 5 if second == first else second
