"""Where the stages run: threads, processes, shared memory and ranks. Nothing here changes a batch."""
