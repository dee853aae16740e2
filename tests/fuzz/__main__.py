"""Checks the properties with new seeds until the time is up, and gives each the same time."""

import argparse
import random
import sys
import time
import traceback
from collections import Counter

from tests.fuzz.properties import all_properties


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("only", nargs="*", help="Words in the names of the properties to check.")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, help="Check each property once, with this seed.")
    options = parser.parse_args()
    known = {each.name: each for each in all_properties()}
    names = [name for name in known if any(word in name for word in options.only or [""])]
    if not names:
        parser.error(f"no property has such a name. There are: {', '.join(known)}")

    waiting, failed, seconds, checks = set(names), set(), Counter(), Counter()
    ends = time.monotonic() + 60 * options.minutes
    while waiting and (started := time.monotonic()) < ends:
        name = min(waiting, key=seconds.__getitem__)
        seed = random.getrandbits(32) if options.seed is None else options.seed
        if not holds(known[name], seed):
            failed.add(name)
        if name in failed or options.seed is not None:
            waiting.remove(name)
        seconds[name] += time.monotonic() - started
        checks[name] += 1
    for name in names:
        verdict = "FAILED" if name in failed else "held" if checks[name] else "not run"
        print(f"{verdict:7} {checks[name] * known[name].examples:9,} inputs  {name}")
    return 1 if failed else 0


def holds(statement, seed):
    try:
        statement.check(seed)
    except KeyboardInterrupt:
        raise
    except BaseException:  # a panic in a library written in Rust is not an Exception
        traceback.print_exc(limit=-8)
        print(f'To repeat this: make fuzz ONLY="{statement.name} --seed {seed}"\n', flush=True)
        return False
    return True


sys.exit(main())
