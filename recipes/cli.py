"""The `fntrainer` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fntrainer._gc import importing
from fntrainer.errors import Error
from fntrainer.recipes.config import files as config
from fntrainer.recipes.failures import as_refusals

_COMMANDS = {
    "train": (
        "train a model, or go on from the last checkpoint in its folder",
        "fntrainer train tiny data.path=book.txt optimizer.learning_rate=1e-3",
    ),
    "compile": (
        "fill the cache from one process, so that the ranks of `train` compile nothing",
        "fntrainer compile llama3_8b",
    ),
    "eval": (
        "print the validation loss of a run's checkpoint",
        "fntrainer eval tiny out=runs/book data.validation_path=other.txt",
    ),
    "sample": (
        "continue a prompt with a run's checkpoint",
        "fntrainer sample tiny out=runs/book 'sample.prompt=Once upon a time'",
    ),
    "export": (
        "write a run's checkpoint as a folder that transformers loads",
        "fntrainer export finetune export.path=my-model export.dtype=bfloat16",
    ),
    "verify": (
        "check that a recipe's step gives what its plain function gives on one device",
        "fntrainer verify tiny mesh.dp=2 mesh.tp=2 parallel.state=fsdp",
    ),
    "plan": (
        "estimate memory and speed on given hardware, or rank the layouts of so many devices",
        "fntrainer plan llama3_8b hardware=H200 devices=64 batch_size=64",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input gives one line on stderr."""
    try:
        with as_refusals():
            # What looks like a flag, such as --steps=5, gets the same advice as a mistyped key.
            arguments, flags = _parser().parse_known_args(argv)
            if arguments.command == "selftest":
                from fntrainer.recipes.commands.selftest import selftest

                _parser().parse_args(argv)  # It takes no keys, so anything left over is a mistake.
                return selftest(arguments.backend, arguments.ranks)
            if arguments.command == "plan":
                from fntrainer.recipes.commands.plan import plan

                return plan(arguments.recipe, [*flags, *arguments.overrides])
            return _run(arguments.command, arguments.recipe, [*flags, *arguments.overrides])
    except KeyboardInterrupt:
        return _fail("interrupted.", status=130)
    except BrokenPipeError:
        # The reader has gone, as with `| head`; Python's flush at exit would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Error as error:
        return _fail(str(error))


def _run(command: str, name: str, overrides: Sequence[str]) -> int:
    recipe = config.load(name, overrides)
    # Imported late, so that help and mistakes in a recipe do not wait for torch.
    with importing():
        from fntrainer.recipes.commands import export, train, trained
        from fntrainer.recipes.run import ranks

    if command == "train":
        return ranks.run(train.train, recipe, trains=True)
    if command == "compile":
        from fntrainer.recipes.commands.compile import compile_recipe

        return compile_recipe(recipe)
    if command == "verify":
        recipe.mesh.simulated |= ranks.started() == 1
        return ranks.run(train.verify, recipe, trains=True)
    recipe = trained.recipe_of_run(name, overrides, recipe)
    if command == "eval":
        return ranks.run(trained.evaluate, recipe)
    if command == "sample":
        return ranks.run(trained.sample, recipe, needs_data=recipe.sample.prompt is None)
    if ranks.started() == 1:  # Writing files needs neither the training's ranks nor its GPUs.
        recipe.mesh, recipe.device = config.load("tiny").mesh, "cpu"
    return ranks.run(export.export, recipe, needs_data=False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}.", f"See '{self.prog} --help'.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fntrainer", description="Train a model from a recipe.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    shipped = ", ".join(config.SHIPPED)
    for name, (purpose, example) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"Example: {example}",
            epilog=f"keys and defaults:\n\n{config.DEFAULTS.read_text('utf-8')}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument("recipe", metavar="RECIPE", help=f"a YAML file, or one of: {shipped}")
        command.add_argument(
            "overrides", metavar="key=value", nargs="*", default=[], help="changes to the recipe"
        )
    command = commands.add_parser("selftest", help="check each transform on this machine's devices")
    command.add_argument("--ranks", type=int, help="by default, one for each GPU")
    command.add_argument("--backend", choices=("inductor", "eager"), help="inductor on GPUs")
    return parser


def _fail(message: str, status: int = 1) -> int:
    print("fntrainer:", *(line.strip() for line in message.splitlines()), file=sys.stderr)
    return status
