"""Building blocks on torch.distributed: devices, process groups, tensor shards and sequence parallelism.

The strategies that use them (DDP, FSDP and DeepSpeed) are in `runner.parallel`.
"""
