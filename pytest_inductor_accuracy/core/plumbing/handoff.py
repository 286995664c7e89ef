"""The names of the files through which pytest and a child process talk.

Each child has a temporary folder. Files, unlike a pipe, keep what a child said before it died.
"""

# Written by pytest before the child starts: the task and its arguments.
REQUEST = "request"

# Written by the child: what it is doing now, the files that its verdict rests on, and at the very
# end either {"value": ...} or {"error": ...}.
PHASE = "phase"
SOURCES = "sources"
ANSWER = "answer"
# The variation that is being tried, so that it can be named if the child dies of it.
VARIATION = "variation"
# A failure, while it is being narrowed down. It stands if the child dies or runs out of time.
VERDICT = "verdict"
# An empty file, which the child makes once it departs from Inductor's stock build.
FAST_BUILD = "fast_build"
# An empty file, which says that the GPU refused an allocation, even if the cell then went on.
CARD_WAS_FULL = "card_was_full"
# A folder with the code that Inductor generated. The names of its files sort by age.
CODE = "code"
# The packed footprint. What it shares with those of other cells is in the folder above.
FOOTPRINT = "footprint"

# Written by the child's keeper: the child's process id, the end of its output, and its exit code.
PID = "pid"
LOG = "log"
LOG_LIMIT = 1 << 20
EXIT_CODE = "exit"

# The steps of one diagnosis are separate children, which share a further folder. It holds what
# they have found so far, the compiler stage being tried (in case the child dies of it), and the
# standalone script with its data.
DIAGNOSIS = "diagnosis.json"
SUSPECT = "suspect.json"
# The outcome of each trial of the search for a short script, so that it can go on after a crash.
TRIALS = "trials.json"
SCRIPT = "repro.py"
SCRIPT_DATA = "repro.pt"
# The few lines of plain torch. Once they have failed by themselves, they take the script's place.
SHORT_SCRIPT = "short.py"
SHORT_DATA = "inputs.pt"
# The script that runs only the wrong kernel, and its data.
KERNEL_SCRIPT = "kernel.py"
KERNEL_DATA = "kernel.pt"
