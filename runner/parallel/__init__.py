"""The parallel strategies: DDP, FSDP and DeepSpeed ZeRO. Each implements `runner.plugin.Engine`."""
