"""What is known of each model, for whoever is on call."""

from collections.abc import Container
from typing import Any

from .._base import clock
from .._base.errors import ConfigError
from .ledger import DECLARED
from .memory import Identity, Known, Memory, Mind, store_at
from .records import described

# Seconds for which a command waits for the store. It is of no use without it.
_PATIENCE = 5.0


def status_of(known: Known, name: str, declared: Container[str]) -> dict[str, Any]:
    known.records.read([known.drains, *known.cells])
    return _described(known, name, declared)


def _described(known: Known, name: str, declared: Container[str] | None) -> dict[str, Any]:
    """Of the limits that users have declared, it shows those that are `declared`, or else all."""
    now, health = clock.now(), known.health.value
    down = health.down or known.key_health.value.down
    drained_for = known.drained_until(name) - now
    limits = {}
    for title, bucket in known.ledger.value.buckets.items():
        if declared is None or title in declared or not title.startswith(DECLARED):
            limits[title.rstrip("0123456789 ")] = {
                "size": bucket.size,
                "remaining": round(max(bucket.refilled(now).level, 0)),
                "window": round(bucket.window, 1),
            }
    return {
        "name": name,
        "model": known.label[1],
        "host": known.label[2],
        "health": "drained" if drained_for > 0 else "down" if down else "up",
        "reason": down or None,
        "drained_for": round(drained_for, 1) if drained_for > 0 else None,
        "usual_start": health.usual_start(streamed=bool(health.starts)),
        "limits": limits,
    }


def status_of_all(memory: Memory) -> list[dict[str, Any]]:
    """The status of every model, with each key, that a shared memory knows of."""
    mind = _patient_mind(memory)
    try:
        rows = [_described(known, known.label[0], None) for known in _all_in(mind)]
    except Exception as error:
        raise _unusable(mind, error) from None
    return sorted(rows, key=lambda row: (row["name"], row["host"]))


def drain(memory: Memory, name: str, seconds: float) -> None:
    """Make every process that shares `memory` ask the models of this name last."""
    mind, now = _patient_mind(memory), clock.now()
    mind.drains.change(lambda drains: drains.with_name(name, now + seconds, now))
    try:
        mind.records.write_or_raise()
    except Exception as error:
        raise _unusable(mind, error) from None


def _patient_mind(memory: Memory) -> Mind:
    assert memory.place is not None
    return Mind(store_at(memory.place, _PATIENCE))


def _all_in(mind: Mind) -> list[Known]:
    assert mind.records.store is not None
    # The records are named "health-MODEL", and "key-MODEL-ACCOUNT" unless the key is not shared.
    names = [name.split("-") for name in mind.records.store.names()]
    pairs = {(name[1], name[2]) for name in names if len(name) == 3}
    with_keys = {model for model, _ in pairs}
    pairs |= {(name[1], "") for name in names if len(name) == 2 and name[1] not in with_keys}
    found = []
    for model, account in sorted(pairs):
        known = Known(mind, Identity(model, account))
        mind.records.read_or_raise([mind.drains, *known.cells])
        if labels := [cell.label for cell in known.cells if cell.label]:
            known.label = tuple(labels[-1])  # a key's own, if it has one
            found.append(known)
    return found


def _unusable(mind: Mind, error: Exception) -> ConfigError:
    assert mind.records.store is not None
    return ConfigError(
        f"The memory at {mind.records.store.address} cannot be used ({described(error)}).",
        transient=True,
    )
