"""The batch sizes of a built-in model's two calls."""

from ...core.configuration import Configuration


def batch_sizes(config: Configuration, usual: int) -> tuple[int, int]:
    """The two sizes differ only in a dynamic cell under the strict protocol.

    Such a cell avoids a size of 1 unless the user asks for it, because torch never keeps 1
    symbolic. Its second size is odd.
    """
    first = config.batch_size or usual
    if config.shape == "static" or config.protocol == "upstream":
        return first, first
    if config.batch_size is None:
        first = max(first, 2)
    second = max(3, (first // 2) | 1)
    return first, 5 if second == first else second
