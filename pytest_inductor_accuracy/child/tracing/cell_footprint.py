"""Makes the footprint of the cell that this child checks."""

import contextlib
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from ...compiler.traced_code import note_operators, note_traced_code
from ...core.plumbing import handoff
from ...core.plumbing.files import write_atomically
from ...core.plumbing.text import printable
from ...footprints.compiler_sources import digest_of
from ...footprints.footprint import Footprint
from ...footprints.kernel_helpers import helpers_used_by
from .line_log import LineLog
from .line_probes import PROBE_NAME


@contextlib.contextmanager
def recording_footprint(log: LineLog, cell_id: str, folder: Path) -> Iterator[None]:
    """The lines that ran before, as torch was imported, are kept apart: they bear on every cell."""
    started, operators = time.monotonic(), set[str]()
    note_traced_code(log.note_all_of, PROBE_NAME)
    note_operators(operators.add)
    at_start = log.take()
    yield
    lines = log.take()
    code = b"\n".join(file.read_bytes() for file in (folder / handoff.CODE).glob("*")).decode()
    footprint = Footprint(
        printable(cell_id),
        seconds=round(time.monotonic() - started, 2),
        sources=log.sources_digest,
        at_start=digest_of(at_start),
        packed_lines=zlib.compress(lines),
        operators=sorted(operators),
        functions=helpers_used_by(code, log.sources.texts),
    )
    packers = (log.sources.pack, lambda: zlib.compress(at_start))
    for path, pack in zip(footprint.shared_paths, packers, strict=True):
        # The folder above a child's is the run's, so each is packed only once.
        if not (file := folder.parent / path).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, pack())
    write_atomically(folder / handoff.FOOTPRINT, footprint.pack())
