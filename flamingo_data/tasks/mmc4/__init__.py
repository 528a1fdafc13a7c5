"""Web pages whose images are matched to sentences by similarity, as in MMC4, and ChatGPT-style records."""

from flamingo_data.tasks.mmc4.task import Mmc4Task

__all__ = ["Mmc4Task"]
