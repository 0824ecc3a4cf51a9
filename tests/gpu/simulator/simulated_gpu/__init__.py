"""Two simulated CUDA devices, for running the GPU path on a machine that has none.

A tensor on one of them is a CPU tensor whose storage is labelled with the device, so views,
parameters and autograd work as ever. `calls` shows Python the label in place of the CPU,
`kernels` applies CUDA's rules to each operation, and `cuda` stands in for `torch.cuda`.

It has CUDA's errors and waits, but not its speed, its kernels' rounding or a limit on memory.
"""

import threading
from collections import Counter

launches = Counter()  # by operation
stalls = Counter()  # times that the host waited for all queued work, by (cause, "file:line")
installed = False


def install():
    """For the rest of this process, in this thread and in those that start later."""
    global installed
    import torch  # first, since the hook in sitecustomize.py then calls this function

    from simulated_gpu import calls, cuda, kernels

    if installed:
        return
    installed = True
    vars(torch.cuda).update(cuda.API)
    torch.Generator = cuda.Generator
    calls.Calls().__enter__()
    kernels.Kernels().__enter__()
    start = threading.Thread.start

    def start_with_modes(thread):  # Each thread has its own stack of torch's modes.
        run = thread.run

        def run_with_modes():
            del thread.run
            with calls.Calls(), kernels.Kernels():
                run()

        thread.run = run_with_modes
        start(thread)

    threading.Thread.start = start_with_modes
