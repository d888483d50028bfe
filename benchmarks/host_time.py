"""The host time of one eager op call, beside SDPA's."""

from . import command
from .settings import Settings


def main() -> int:
    options = command.parser_for("benchmarks.host_time", __doc__).parse_args()
    return int(command.run_rows(options, ["host"], Settings()).failed)


if __name__ == "__main__":
    command.exit_with(main)
