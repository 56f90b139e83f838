"""Checkpoints of sharded runs: folders of ``torch.distributed.checkpoint``, with checksums."""
