"""What the `watch` command tells each process of its job, through their environment."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from ..core.plumbing.plain_data import PlainData
from ..core.plumbing.variables import STARTUP_VARIABLE, WATCH_VARIABLE
from ..core.sampling import Sampling

_STARTUP = str(Path(__file__).with_name("startup"))
# A process that cannot store a result leaves a file of this kind in the scratch folder.
PROBLEM = ".problem"


@dataclass(frozen=True)
class Orders(PlainData):
    sampling: Sampling
    results: str
    # A folder that lasts as long as the job.
    scratch: str
    # The command that watches the job again.
    repro: str
    diagnose_seconds: float | None

    def environment(self) -> dict[str, str]:
        """A script may set PYTHONPATH anew. A .pth file then brings the folder back."""
        path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
        ours = {WATCH_VARIABLE: json.dumps(self.to_dict()), STARTUP_VARIABLE: _STARTUP}
        return {**os.environ, "PYTHONPATH": path, **ours}
