"""Print the JSON Schema of a loader's config, with which an editor completes and checks its keys.

Example:
  flamingo-data schema  # Save the output, and begin a config with: # yaml-language-server: $schema=FILE
"""

from __future__ import annotations

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(args: argparse.Namespace) -> int:
    from flamingo_data.config.schema import config_schema

    print(json.dumps(config_schema(), indent=2))
    return 0
