"""The ops for GPUs. Everything but `flash.py` and `device.Card` also runs on a CPU."""
