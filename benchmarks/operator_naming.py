"""How often a failure names the operator whose lowering is wrong, amid a model's fused kernels.

python -m benchmarks.operator_naming --survey sites.jsonl

Each lowering that the models reach is made wrong in turn, in the model that has had the fewest
faults so far. The survey is that of `lowering_faults`.
"""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import lowering_sites
from benchmarks.detection import MODELS
from benchmarks.lowering_faults import check_apart, small_cells, survey
from benchmarks.tables import print_header, print_row
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES
from pytest_inductor_accuracy.core.plumbing.resources import usable_cores
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.results.causes import group_by_cause


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--survey", type=Path, required=True)
    parser.add_argument("--model", nargs="+", default=MODELS, help="built-in models")
    parser.add_argument("--mode", nargs="+", default=["inference"], choices=AXES["mode"])
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    reaches = survey(small_cells(options.model, options.mode), options.survey, options.jobs)
    sites = {site for reach in reaches.values() for site in reach.sites}
    faults, plan = Counter[Cell](), {}
    for site in sorted(filter(lowering_sites.is_lowering, sites)):
        plan[site] = min((c for c in reaches if site in reaches[c].sites), key=faults.__getitem__)
        faults[plan[site]] += 1
    print_header("lowering", "model", "status", "operator named")
    wrong, named_rightly = [], 0
    with ThreadPoolExecutor(options.jobs) as threads:
        for site, reach in zip(plan, threads.map(check_apart, plan.values(), plan), strict=True):
            failure = reach.result.failure if reach.result else None
            operator = failure.operator if failure else None
            print_row(site, plan[site].model, reach.status, operator or "")
            if reach.result and reach.status is Status.FAIL_ACCURACY:
                wrong.append(Record(plan[site], reach.result, "failed"))
                named_rightly += operator == site
    models = len({record.cell.model for record in wrong})
    print(f"\n{len(wrong)} of {len(plan)} faults give wrong values, in {models} models.")
    print(f"{named_rightly} name the right operator. They are {len(group_by_cause(wrong))} causes.")


if __name__ == "__main__":
    main()
