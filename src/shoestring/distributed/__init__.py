"""Devices, process groups, DDP and FSDP."""
