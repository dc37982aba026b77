"""Keeps a corpus's audit in the cache, so that a launch need not repeat it."""

import errno
import logging
import zipfile
from collections.abc import Callable

from etils import epath

from transformer.config import DataConfig
from transformer.data import cache
from transformer.data.audit import Audit
from transformer.system.files import write_atomically

log = logging.getLogger(__name__)


class AuditCache:
    """It has a file on this host, and one in any bucket."""

    def __init__(self, config: DataConfig, identity: object) -> None:
        local = cache.local_folder(config, identity, "audits").with_suffix(".npz")
        self._files = [epath.Path(path) for path in (local, cache.in_bucket(config, local)) if path]

    def is_ready(self) -> bool:
        return any(path.exists() for path in self._files)

    def load(self, new_audit: Callable[[], Audit]) -> Audit:
        found = next(filter(None, map(_stored, self._files)), None) or new_audit()
        for path in self._files:
            if not path.exists():
                _store(found, path)
        return found


def _stored(path: epath.Path) -> Audit | None:
    if not path.exists():
        return None
    try:
        return Audit.from_bytes(path.read_bytes())
    except (zipfile.BadZipFile, EOFError, ValueError, LookupError, TypeError):
        log.warning(f"{path} is damaged, so the text is audited again.")
        path.unlink(missing_ok=True)
        return None


def _store(found: Audit, path: epath.Path) -> None:
    try:
        write_atomically(path, found.to_bytes())
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):  # Prepared data may be shared read-only.
            raise
