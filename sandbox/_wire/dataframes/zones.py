"""Names time zones, and looks them up. pandas is never given a name: it takes some as paths.

A zone of pytz, which pandas 2 uses, or of dateutil has that library in its name, as in
`pytz:Europe/Oslo`. pandas counts each library's zones as other dtypes, and their clock times can
differ too: pytz has no summer time after 2037.
"""

import importlib
import re
from datetime import UTC, timedelta, timezone, tzinfo

_ZONE_NAME = re.compile(r"[A-Z][\w+-]*(/[A-Z][\w+-]*){0,2}", re.ASCII)
_OFFSET = re.compile(r"[+-]\d\d:\d\d")
_MODULES = {"pytz": "pytz", "dateutil": "dateutil.tz"}


def zone_name(zone: tzinfo) -> str:
    import pyarrow as pa  # a sandbox without it still reads zones

    library, name = type(zone).__module__.partition(".")[0], str(pa.lib.tzinfo_to_string(zone))
    return f"{library}:{name}" if library in _MODULES else name


def zone_named(name: str) -> tzinfo:
    library, _, rest = name.partition(":")
    if library not in _MODULES:
        return standard_zone(name)
    standard = standard_zone(rest)
    try:
        module = importlib.import_module(_MODULES[library])
    except ImportError:  # the name comes from another installation, and pandas 3 needs no pytz
        return standard
    zone: tzinfo | None
    if standard is UTC:
        zone = module.UTC
    elif isinstance(standard, timezone):
        seconds = int(standard.utcoffset(None).total_seconds())
        is_pytz = library == "pytz"
        zone = module.FixedOffset(seconds // 60) if is_pytz else module.tzoffset(None, seconds)
    else:
        zone = module.timezone(rest) if library == "pytz" else module.gettz(rest)
    return zone or standard


def standard_zone(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    if _OFFSET.fullmatch(name):
        return timezone(timedelta(hours=int(name[:3]), minutes=int(name[0] + name[4:])))
    return zone_info(name)


def zone_info(name: str) -> tzinfo:
    from zoneinfo import ZoneInfo  # Lua's guests, and most hosts, never need it

    if not _ZONE_NAME.fullmatch(name):
        raise ValueError("a time zone is not known")
    return ZoneInfo(name)
