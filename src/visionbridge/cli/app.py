"""The two entry points, and the one place where errors become messages and exit codes."""

import logging
import sys
from typing import Annotated

import typer

from visionbridge import __version__
from visionbridge.cli import align, bench, build, chat, encode, export, inspect, serve, triton, verify
from visionbridge.errors import GateError, VisionBridgeError
from visionbridge.progress import log


def _new_app() -> typer.Typer:
    # Plain help: rich takes longer to import than all the rest, and would read `[export]` as markup.
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"visionbridge {__version__}")
        raise typer.Exit


app, export_app = _new_app(), _new_app()
export_app.command(no_args_is_help=True)(export.export)
for command in (
    *(export.export, build.build, verify.verify, encode.encode, chat.chat, inspect.inspect),
    *(bench.bench, align.align, serve.serve, triton.triton),
):
    app.command(no_args_is_help=True)(command)


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Export a vision-language model's tower to ONNX and TensorRT, prove parity, and feed any LLM.

    Exit codes: 0 done, 1 a gate failed, 2 bad input or set-up.

    \b
    Example:
      visionbridge export HuggingFaceTB/SmolVLM-256M-Instruct --out smolvlm
      visionbridge chat smolvlm photo.jpg --prompt "What is this?"
    """


def _run(commands: typer.Typer) -> None:
    handler = logging.StreamHandler(_Stderr())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        commands()
    except VisionBridgeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, GateError) else 2)
    finally:
        log.removeHandler(handler)


class _Stderr:
    """Looked up at each write, since a progress bar stands in for stderr while it is drawn."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


def main() -> None:
    _run(app)


def export_projector() -> None:
    _run(export_app)
