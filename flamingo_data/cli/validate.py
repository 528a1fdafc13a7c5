"""Count shards and samples, and list what is missing, damaged or repeated.

Example:
  flamingo-data validate 'data/{00000..00999}.tar'

The exit status is 1 if there is a problem.
"""

from __future__ import annotations

import argparse

from flamingo_data.cli._console import counted, positive_int, progress_bar, show_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help="brace patterns, globs, folders, URLs or pipes")
    parser.add_argument("--jobs", type=positive_int, metavar="N", help="shards to read at once")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--write-sizes", action="store_true", help="write the counts to sizes.json beside the shards")
    sizes.add_argument("--sizes-file", metavar="FILE", help="write the counts to this file instead")


def run(args: argparse.Namespace) -> int:
    from flamingo_data.cli._validate_text import integrity_lines
    from flamingo_data.inspection.integrity import Integrity
    from flamingo_data.shards import size_check
    from flamingo_data.shards.patterns import expand_shards
    from flamingo_data.shards.shard_set import TarShards
    from flamingo_data.shards.streams import Reading
    from flamingo_data.shards.survey import survey_shards

    reading, report = Reading(), Integrity()
    shards = TarShards(expand_shards(args.shards, reading.limits))
    if args.write_sizes:
        size_check.check_writable(shards)
    with progress_bar("Counting", len(shards), "shards") as advance:
        survey = survey_shards(shards, workers=args.jobs, on_shards=advance)
    report.add(shards, survey, reading, args.shards, args.write_sizes)
    if args.sizes_file:
        report.sizes_written.append(size_check.write_sizes_to(args.sizes_file, shards, survey))
    verdict = f"Found {counted(len(report.problems), 'problem')}."
    show_result(args, {"ok": not report.problems, **report.as_json()}, "\n".join([*integrity_lines(report), verdict]))
    return 1 if report.problems else 0
