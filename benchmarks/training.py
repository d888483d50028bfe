"""Time and peak GPU memory of the loss, and of a whole training step at a 2 B model's shape."""

from . import command
from .settings import Settings


def main() -> int:
    parser = command.parser_for("benchmarks.training", __doc__)
    parser.add_argument(
        "--only",
        choices=["loss", "step", "experts", "qlora"],
        help="default: all; the step needs 24 GB of host memory",
    )
    parser.add_argument(
        "--tokens",
        type=command.positive,
        default=Settings.training_tokens,
        help="in the whole step's one sequence",
    )
    parser.set_defaults(device="cuda")
    options = parser.parse_args()
    settings = Settings(peers=not options.no_peers, training_tokens=options.tokens)
    return int(command.run_rows(options, [f"training/{options.only or '*'}"], settings).failed)


if __name__ == "__main__":
    command.exit_with(main)
