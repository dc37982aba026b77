"""Orbax checkpoints, with a checksum on every array: Orbax alone restores a flipped bit without a word."""

import contextlib
import json
import logging
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Array

from transformer.config import TrainConfig
from transformer.errors import Diverged, UserError
from transformer.runs.folder import RunFolder
from transformer.runs.schedule import steps_to_keep
from transformer.sharding import from_every_host, is_first_host, wait_for_hosts

log = logging.getLogger(__name__)

Items = dict[str, Any]  # "params", and in a resumable checkpoint "optimizer": trees of arrays.
_NOT_DAMAGE = "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXH|PermissionError|MemoryError"


class Damaged(Exception):
    pass


@jax.jit
def _checksum(array: Array) -> tuple[Array, Array]:
    """Each word times an odd number that depends on its place. An integer sum is the same under any sharding."""
    places = jnp.arange(array.size, dtype=jnp.uint32).reshape(array.shape)
    words = jax.lax.bitcast_convert_type(array, jnp.uint32)
    return (words * ((2 * places + 1) * np.uint32(0x9E3779B9))).sum(dtype=jnp.uint32), jnp.isfinite(array).all()


def _by_name(items: Items) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(items)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _checksums(items: Items) -> dict[str, tuple[Any, Any]]:
    # CPUs run independent programs in any order, and would deadlock in each other's collectives.
    in_turn = jax.block_until_ready if jax.default_backend() == "cpu" else lambda sums: sums
    return jax.device_get({name: in_turn(_checksum(array)) for name, array in _by_name(items).items()})


def _crc(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def saved_steps(folder: RunFolder) -> list[int]:
    names = [path.name for path in folder.checkpoints.iterdir()] if folder.checkpoints.exists() else []
    steps = sorted(int(name) for name in names if name.isdigit())
    # A bucket has no atomic rename, so there Orbax saves in place and adds this file last.
    return [step for step in steps if folder.is_local or (folder.checkpoints / f"{step}/commit_success.txt").exists()]


def read_progress(folder: RunFolder, step: int) -> dict[str, Any]:
    """What training noted at `step`, with each array's shape and checksum under "arrays"."""
    try:
        record = json.loads((folder.checkpoints / str(step) / "progress" / "metadata").read_bytes())
        if record.pop("crc32") == _crc(record) and record["step"] == step:
            return record
    except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
        pass
    raise Damaged("its record of progress is missing or altered")


def _is_resumable(record: dict[str, Any]) -> bool:
    return any(name.startswith("optimizer/") for name in record["arrays"])


def restore(folder: RunFolder, step: int, wanted: Items) -> Items:
    """The items of a checkpoint, with the shapes and shardings of `wanted`, or `Damaged` on every host."""
    stored = {
        name: entry for name, entry in read_progress(folder, step)["arrays"].items() if name.split("/")[0] in wanted
    }
    shapes = {name: list(leaf.shape) for name, leaf in _by_name(wanted).items()}
    for name in sorted(stored.keys() | shapes.keys()):
        had, has = stored.get(name, {}).get("shape", "absent"), shapes.get(name, "absent")
        if had != has:
            raise UserError(
                f"checkpoint {step} of {folder.path} is of another model: {name} is {had} there and {has} here. "
                "Use the code and the config.json that it was trained with."
            )
    failure, items = "", {}
    try:
        for item, tree in wanted.items():
            # The bare handler has no barrier, where a host that read well would wait for one that failed.
            path = folder.checkpoints / str(step) / item
            items[item] = ocp.StandardCheckpointHandler().restore(path, args=ocp.args.StandardRestore(tree))
    except jax.errors.JaxRuntimeError:
        raise  # Such as a full device, which is no fault of the checkpoint's.
    except Exception as error:  # Orbax raises this very class for a truncated file.
        failure = f"{error.__cause__ or error!r}"
    if failure := max(from_every_host(failure)):
        if re.search(_NOT_DAMAGE, failure):
            raise UserError(f"cannot read checkpoint {step} of {folder.path}: {failure:.200}. Fix that, and try again.")
        raise Damaged(f"its arrays cannot be read ({failure:.120})")
    for name, (checksum, _) in _checksums(items).items():
        if checksum != stored[name]["checksum"]:
            raise Damaged(f"{name} fails its checksum")
    return items


def resume(folder: RunFolder, wanted: Items) -> tuple[Items, dict[str, Any]] | None:
    """The newest whole resumable checkpoint and its progress. Those after it are cleared out of the way."""
    found, damaged, ahead = None, {}, []
    for step in reversed(saved_steps(folder)):
        try:
            record = read_progress(folder, step)
            if _is_resumable(record):
                found = restore(folder, step, wanted), record
                break
            ahead.append(step)  # Weights only. Training is about to write them again.
        except Damaged as reason:
            damaged[step] = reason
    if found is None and len(damaged) > 1:  # So much damage more likely has one cause, which may pass.
        raise UserError(
            f"no checkpoint in {folder.checkpoints} can be resumed from; for the newest, {damaged[max(damaged)]}. "
            "Restore them, or move that folder away to start again."
        )
    wait_for_hosts("checkpoints read")
    if is_first_host():
        for step, why in damaged.items():
            log.warning(f"checkpoint {folder.checkpoints / str(step)} is damaged: {why}. It goes to {folder.damaged}")
            name = f"{step}-{time.time_ns()}"
            folder.write(folder.damaged / f"{name}.txt", f"{why}\n".encode())  # In a bucket, this makes the folder.
            (folder.checkpoints / str(step)).rename(folder.damaged / name)
        for step in ahead:
            (folder.checkpoints / str(step)).rmtree()
    wait_for_hosts("checkpoints cleared")
    return found


class Saver:
    """Saves in the background. An old checkpoint goes only once the new one is whole."""

    def __init__(self, folder: RunFolder, config: TrainConfig) -> None:
        self._folder, self._config = folder, config
        self._resumable = {}  # Each with the best step until then.
        for step in saved_steps(folder):
            with contextlib.suppress(Damaged):
                if _is_resumable(record := read_progress(folder, step)):
                    self._resumable[step] = record.get("best_step", 0)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self, cleanup_tmp_directories=True, lightweight_initialize=True
        )
        with self._clear_errors():
            self._manager = ocp.CheckpointManager(folder.checkpoints, options=options)

    def save(self, step: int, items: Items, progress: dict[str, Any]) -> None:
        arrays, checksums = _by_name(items), _checksums(items)
        if not all(finite for _, finite in checksums.values()):
            raise Diverged(f"the weights are not finite after step {step}, so they were not saved. Lower the rate.")
        described = {name: {"shape": arrays[name].shape, "checksum": int(checksums[name][0])} for name in arrays}
        record = progress | {"step": step, "arrays": described}
        if "optimizer" in items:
            self._resumable[step] = progress["best_step"]
        parts = {item: ocp.args.StandardSave(tree) for item, tree in items.items()}
        parts["progress"] = ocp.args.JsonSave(record | {"crc32": _crc(record)})
        with self._clear_errors():
            self._manager.save(step, args=ocp.args.Composite(**parts), force=True)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        with self._clear_errors():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._clear_errors():
            self._manager.close()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        keep = steps_to_keep(self._config, steps, {s: self._resumable[s] for s in steps if s in self._resumable})
        return [step in keep for step in steps]

    @contextlib.contextmanager
    def _clear_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports the system's errors as ValueError.
            is_full = "No space left" in str(error) or "quota exceeded" in str(error).lower()
            reason = "the disk is full" if is_full else str(error).splitlines()[0][:300]
            raise UserError(
                f"cannot save in {self._folder.checkpoints}: {reason}. "
                "Fix that and launch again: the run resumes from its last whole checkpoint."
            ) from None
