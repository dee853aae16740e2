"""Takes what may be secret out of the URLs that an exception quotes."""

import re

_CREDENTIALS = re.compile(r"(?<=://)[^\s/?#]*@")
_PATH_AND_QUERY = re.compile(r"(?<!\S)(?P<path>[^\s/]*+/[^\s?#]*+)(?P<query>[?#]\S++)")
_PARAMETER = re.compile(r"(?P<start>[?#&])(?P<name>[\w.%\[\]$-]++=(?!=))?(?P<value>[^#&]*+)")
_CLOSING = "'\"`)]}>.,;:"
_HIDDEN = "***"


def without_url_secrets(text: str) -> str:
    """Return text in which no URL has a user, a password or the values of its query.

    Args:
        text: Any text. A path with a query counts too, since some libraries quote only that.
    """
    return _PATH_AND_QUERY.sub(_without_values, _CREDENTIALS.sub("", text))


def _without_values(url: re.Match[str]) -> str:
    query = url["query"].rstrip(_CLOSING)
    return url["path"] + _PARAMETER.sub(_without_value, query) + url["query"][len(query) :]


def _without_value(parameter: re.Match[str]) -> str:
    start, name, value = parameter.groups()
    is_anchor = start == "#" and not name
    return f"{start}{name or ''}{_HIDDEN}" if value and not is_anchor else parameter[0]
