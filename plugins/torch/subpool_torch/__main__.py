"""Runs an unchanged script or module with subpool as PyTorch's CUDA allocator."""

import argparse
import dataclasses
import os
import runpy
import sys

from ._enable import Options, start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m subpool_torch", description=__doc__)
    parser.add_argument("--max-size", type=int, metavar="BYTES", help="the most bytes to reserve")
    parser.add_argument("--log", metavar="FILE", help="record every call, for `subpool replay`")
    parser.add_argument(
        "--share-between-streams",
        action="store_true",
        help="only if no other library captures graphs",
    )
    parser.add_argument(
        "--headroom", type=int, default=0, metavar="BYTES", help="what to leave free on each device"
    )
    parser.add_argument(
        "--release-when-idle",
        type=float,
        metavar="SECONDS",
        help="empty the cache of a device that has not been used for this long",
    )
    parser.add_argument(
        "--no-pinned", dest="pinned", action="store_false", help="leave pinned memory to PyTorch"
    )
    parser.add_argument("--cupy", action="store_true", help="make CuPy use the same pool")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script and its arguments")
    args = parser.parse_args()
    if not args.program:
        parser.error("name a script to run")
    if not args.is_module and not os.path.exists(args.program[0]):
        parser.error(f"there is no script {args.program[0]!r}")
    try:
        given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
        pool = start(None, Options(**given))
        if args.cupy:
            pool.share_with_cupy()
    except (RuntimeError, ValueError, ImportError) as error:
        parser.exit(2, f"{error}\n")

    sys.argv = args.program
    if args.is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
