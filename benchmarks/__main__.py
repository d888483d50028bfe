"""Times Lanewise beside its peers and the machine's limits."""

from __future__ import annotations

from pathlib import Path

from . import command, tables
from .results import Run
from .runner import ON_REQUEST, Runner, select
from .settings import Settings


def main() -> int:
    parser = command.parser_for("benchmarks", __doc__)
    parser.add_argument(
        "filters",
        nargs="*",
        help="groups, rows or globs, such as attention, matmul/*/m1 or t8 "
        f"(default: every group but {', '.join(ON_REQUEST)})",
    )
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    parser.add_argument("--table", type=Path, metavar="FILE", help="print a saved run as Markdown and stop")
    options = parser.parse_args()
    if options.table:
        print(tables.markdown(Run.load(options.table)))
        return 0
    if options.list:
        with Runner(options.device) as runner:
            print(*(select(runner.rows, options.filters) if options.filters else runner.rows), sep="\n")
        return 0
    return int(command.run_rows(options, options.filters, Settings(peers=not options.no_peers)).failed)


if __name__ == "__main__":
    command.exit_with(main)
