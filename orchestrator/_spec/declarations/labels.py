"""Checks the labels by which conversations are found."""

from collections.abc import Mapping

from orchestrator._records.bounds import MAX_LABEL_NAME, MAX_LABEL_VALUE, MAX_LABELS
from orchestrator._records.errors import ConfigError


def checked_labels(labels: object) -> dict[str, str]:
    """Return a copy of a value that was given for `labels`, or raise `ConfigError`."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or len(labels) > MAX_LABELS:
        raise ConfigError(
            f'labels must be a map of up to {MAX_LABELS} names, such as {{"tenant": "acme"}}, '
            f"not {labels!r:.100}"
        )
    for name, value in labels.items():
        if not (_is_text(name, MAX_LABEL_NAME) and name and "=" not in name):
            raise ConfigError(
                f"a label's name must be 1 to {MAX_LABEL_NAME} printable characters, with no '=', "
                f"not {name!r:.100}"
            )
        if not _is_text(value, MAX_LABEL_VALUE):
            raise ConfigError(
                f"the label {name!r} must be a str of up to {MAX_LABEL_VALUE} printable "
                f"characters, not {value!r:.100}"
            )
    return dict(labels)


def with_added(id: str, labels: Mapping[str, str], added: object) -> dict[str, str]:
    """Add to a conversation's labels. None can change, so it cannot pass to another tenant."""
    new = checked_labels(added)
    for name, value in new.items():
        if labels.get(name, value) != value:
            raise ConfigError(
                f"{id} has another value than {value!r} for the label {name!r}, which cannot change"
            )
    return {**labels, **new}


def _is_text(value: object, length: int) -> bool:
    return isinstance(value, str) and len(value) <= length and value.isprintable()
