"""Runs a command, and turns the way it ended into one line and an exit code."""

import errno
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

from transformer.cli import commands
from transformer.cli.flags import parse
from transformer.errors import Diverged, Preempted, UserError

CRASHED, MISTAKE, DIVERGED, PREEMPTED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 75, 130, 141


class _Messages(logging.Handler):
    """Writes above any progress bar. A warning is given once, however many evaluations repeat it."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            tqdm.write(message, sys.stderr)
        elif message not in self._warned:
            self._warned.add(message)
            tqdm.write(f"warning: {message}", sys.stderr)


def _report_unless_abandoned_read(lost: "sys.UnraisableHookArgs") -> None:
    """After one read of a checkpoint fails, Orbax abandons the others, and they raise when they are collected."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(lost.exc_traceback))
    if not any(name.startswith(("orbax", "asyncio")) for name in modules) and "Event loop is closed" not in str(
        lost.exc_value
    ):
        sys.__unraisablehook__(lost)


def _set_up_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    ours = logging.getLogger("transformer")
    ours.handlers, ours.propagate = [_Messages()], False
    ours.setLevel(logging.INFO)
    # Orbax and TFDS log, with tracebacks, the very failures that are reported here in one line.
    for library in ("absl", "asyncio", "sacrebleu", "matplotlib.font_manager"):
        logging.getLogger(library).disabled = True
    sys.unraisablehook = _report_unless_abandoned_read
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("EPATH_USE_TF", "0")  # Buckets go through gcsfs, whether or not TensorFlow is installed.


def _fail(message: object, code: int) -> int:
    print("error:", " ".join(str(message).splitlines()), file=sys.stderr)
    return code


def run(arguments: Sequence[str]) -> int:
    _set_up_output()
    try:
        flags = parse(arguments)
        getattr(commands, f"run_{flags.command}")(flags)
        sys.stdout.flush()
    except UserError as error:
        return _fail(error, MISTAKE)
    except Diverged as error:
        return _fail(error, DIVERGED)
    except Preempted as notice:
        print(notice, file=sys.stderr)
        return PREEMPTED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _fail(f"{where}the disk is full. Free some space and run the same command again.", MISTAKE)
        return _fail(f"{where}{error.strerror or error}. Check the path and its permissions.", MISTAKE)
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            return _fail("out of device memory. Raise train.accumulation, or lower decode.batch_size.", MISTAKE)
        traceback.print_exc()
        return CRASHED
    return 0


def main(command: str | None = None) -> NoReturn:
    code = run([command, *sys.argv[1:]] if command else sys.argv[1:])
    if code in (0, PREEMPTED):
        sys.exit(code)
    # An orderly exit would wait at JAX's barrier for hosts that are themselves waiting for this one.
    sys.stderr.flush()
    os._exit(code)
