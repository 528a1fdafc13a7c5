#!/usr/bin/env python
"""The same as `flamingo-data validate`, for a checkout that is not installed.

Example:
  python scripts/validate_shards.py 'data/{00000..00999}.tar'
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from flamingo_data.cli import main

    sys.exit(main(["validate", *sys.argv[1:]]))
