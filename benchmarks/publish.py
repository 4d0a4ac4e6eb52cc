"""Run a benchmark on the GPU and put its tables in the manual, between the marks of one part of nbs/gpu.md."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from harness import hardware

from fastsparana.core.files import replacing

HERE = Path(__file__).parent
PAGE = HERE.parent / "nbs" / "gpu.md"


def with_tables(page, part, caption, output):
    """`page` with `caption` and the Markdown tables of `output` in place of what the part held."""
    before, start, rest = page.partition(f"<!-- {part} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    tables = re.findall(r"(?:^\|.*\n)+", output, re.MULTILINE)
    if not (end and tables):
        raise SystemExit("The benchmark printed no table." if end else f"{PAGE} has no part named {part}.")
    return before + start + "\n".join([f"{caption}\n", *tables, end]) + after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("script")
    parser.add_argument("options", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    done = subprocess.run([sys.executable, HERE / args.script, *args.options], stdout=subprocess.PIPE, encoding="utf-8")
    print(done.stdout)
    done.check_returncode()
    caption = f"`scripts/gpu.sh {args.part}`, on an {hardware('cuda')}:"
    page = with_tables(PAGE.read_text("utf-8"), args.part, caption, done.stdout)
    with replacing(PAGE) as file:
        file.write(page.encode())
