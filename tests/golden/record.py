"""Records the cuts and the CUDA of fusions, to show what a change to the compiler does to them.

make golden                                   refreshes the files in this folder
make golden GOLDEN_ARGS="--all /tmp/before"   records a few hundred fusions, to compare with `diff -r`
"""

import argparse
import re
from pathlib import Path

from golden import cases

FOLDER = Path(__file__).parent


def normalized(text):
    """With the tensors that have no name of their own numbered in the order in which they appear."""
    numbers = {}
    return re.sub(r"\bt\d+", lambda name: f"t{numbers.setdefault(name[0], len(numbers))}", text)


def recording(programs):
    parts = []
    for program in programs:
        explanation = re.sub(r"\.py:\d+", ".py", program.explain())
        parts.append("".join(f"// {line}\n" for line in normalized(explanation).splitlines()))
        parts += map(normalized, dict.fromkeys(kernel.cuda_code for kernel in program.kernels))
    return "\n".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--all", type=Path, metavar="FOLDER", help="record every case, into this folder")
    parser.add_argument("--only", default="", metavar="PATTERN", help="leave out the cases with other names")
    args = parser.parse_args()
    folder, chosen = args.all or FOLDER, cases.every_case()
    if args.all is None:
        chosen = {name: chosen[f"{name}-sm_90a"] for name in cases.GOLDEN}
    folder.mkdir(exist_ok=True)
    for name, build in chosen.items():
        if re.search(args.only, name):
            (folder / f"{name}.cu").write_text(recording(build()))


if __name__ == "__main__":
    main()
