"""Print the figures of docs/reference/performance.md.

Name any of the tables to have only those: python -m bench cluster report
"""

import sys

from bench import bundle, cluster, doctor, hook, render, report

_SIZED = {
    "`doctor`, 1 GB of log": doctor.measure,
    "`doctor`, 2,500 nodes with one base name": doctor.measure_namesakes,
    "`render --inventory`, 10,000 nodes": render.measure,
}


def print_hook() -> None:
    figures = hook.measure()
    by_name = {figure.case.name: figure.milliseconds for figure in figures}
    print("| Command | Median ms | Peak MiB | Ratio |\n|---|---|---|---|")
    for case, milliseconds, peak in figures:
        ratio = ""
        if case.yardstick:
            ratio = f"{milliseconds / by_name[case.yardstick]:.2f} x {case.yardstick.split(',')[0]}"
        print(f"| {case.name} | {milliseconds:.1f} | {peak:.1f} | {ratio} |")


def print_sizes() -> None:
    print("| Command | Full size | A tenth | Ratio |\n|---|---|---|---|")
    for name, measure in _SIZED.items():
        full, tenth = measure(1.0), measure(0.1)
        cells = [
            f"{each['seconds']:.2f} s" + (f", {each['peak_mib']:.0f} MiB" if len(each) > 1 else "")
            for each in (full, tenth)
        ]
        print(f"| {name} | {' | '.join(cells)} | {full['seconds'] / tenth['seconds']:.1f} |")


_TABLES = {
    "hook": print_hook,
    "bundle": bundle.print_table,
    "sizes": print_sizes,
    "cluster": cluster.print_table,
    "report": report.main,
}

if __name__ == "__main__":
    for table in sys.argv[1:] or _TABLES:
        _TABLES[table]()
        print(flush=True)
