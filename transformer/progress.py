"""Progress bars on standard error."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(what: str, unit: str, items: Iterable | None = None, **options: Any) -> tqdm:
    """Shown only where the package's log is, and redrawn rarely when that is a file."""
    seconds = 0.5 if sys.stderr.isatty() else 60
    quiet = not logging.getLogger("transformer").isEnabledFor(logging.INFO)
    options |= {"mininterval": seconds, "maxinterval": 4 * seconds, "delay": seconds, "dynamic_ncols": True}
    return tqdm(items, what, unit=f" {unit}", leave=False, disable=quiet, **options)
