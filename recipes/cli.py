"""The `fntrainer` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fntrainer.recipes import config
from fntrainer.sharding.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input gives one line on stderr."""
    try:
        # What looks like a flag, such as --steps=5, gets the same advice as a mistyped key.
        arguments, flags = _parser().parse_known_args(argv)
        recipe = config.load(arguments.recipe, [*flags, *arguments.overrides])
        # Imported late, so that help and mistakes in a recipe do not wait for it.
        from fntrainer.recipes.train import train

        train(recipe)
    except KeyboardInterrupt:
        return _fail("interrupted.", status=130)
    except BrokenPipeError:
        # The reader has gone, as with `| head`; Python's flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        return _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _is_out_of_memory(error):
            raise
        return _fail("out of memory. Lower batch_size, seq_len or the model's sizes.")
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}.", f"See '{self.prog} --help'.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fntrainer", description="Train a model from a recipe.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    train = commands.add_parser(
        "train",
        help="train a byte-level Llama on a text file",
        description="Example: fntrainer train tiny data.path=book.txt optimizer.learning_rate=1e-3",
        epilog=f"keys and defaults:\n\n{config.DEFAULTS.read_text('utf-8')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    shipped = ", ".join(config.SHIPPED)
    train.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {shipped}")
    train.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="changes to the recipe"
    )
    return parser


def _is_out_of_memory(error: RuntimeError) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return any(words in str(error) for words in ("out of memory", "can't allocate memory"))


def _fail(message: str, status: int = 1) -> int:
    print("fntrainer:", *(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
