"""Parts that probes share. `blocks` and `attention` import torch; `block_probe` does not."""
