"""Compares what two runs printed to one stream."""

import re
from collections import Counter

# What differs between any two runs. Losses and the like must be equal to the last digit.
_VARIABLE = {
    "<glog>": r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d+( \d+)?",
    "<time>": r"\d{4}-\d\d-\d\d[ _]\d\d:\d\d:\d\d(,\d+| \d+:\d+)?",
    "<pid>": r"(?<=pid )\d+|(?<=[Pp]rocess )\d+(?= spawned| exits)",
    "<duration>": r"(?<=tests in )[\d.]+s|(?<=Time to load deepspeed_shm_comm op: )[\d.e-]+",
    "<speed>": r"(?:(?<=_runtime': )|(?<=_per_second': ))'[\d.e+-]+'",
}
_PROGRESS = re.compile(r"^ranktrace: .*\n", re.MULTILINE)


def without_verdict(stdout, verdict, run_folder):
    closing = f"\n{verdict}\n\nThe run is in {run_folder}\n"
    assert stdout.endswith(closing), f"the output does not end with the verdict:\n{stdout[-2000:]}"
    return stdout.removesuffix(closing)


def without_progress(stderr):
    return _PROGRESS.sub("", stderr)


def differences(untraced, traced):
    """The lines that only the one has, and those that only the other has.

    Ranks print at the same time, so lines come in any order. `print` writes a line's end apart from its text, so one
    rank's line can also land inside another's. Such lines need only hold the same characters in all.
    """
    first, second = _lines(untraced), _lines(traced)
    lost, added = sorted((first - second).elements()), sorted((second - first).elements())
    if Counter("".join(lost)) == Counter("".join(added)):
        return [], []
    return lost, added


def _lines(text):
    for placeholder, pattern in _VARIABLE.items():
        text = re.sub(pattern, placeholder, text)
    return Counter(text.splitlines(keepends=True))
