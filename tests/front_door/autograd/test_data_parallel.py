"""Two local processes train under DistributedDataParallel. They meet in a file, and talk over loopback."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from gradient_harness import assert_close, torch


def test_two_processes_that_share_a_kernel_cache_train_as_one_would(device, tmp_path):
    import data_parallel_worker as worker

    cache, root = tmp_path / "cache", str(Path(__file__).parents[3])
    paths = os.pathsep.join([root, *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"TILEFUSE_CACHE_DIR": str(cache), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    commands = [
        [sys.executable, worker.__file__, str(rank), device, tmp_path] for rank in range(worker.RANKS)
    ]
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    (first_losses, first, binaries), (second_losses, second, others) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(worker.RANKS)
    )
    losses, expected = worker.train(partial(worker.loss, torch.nn.functional), slice(None))
    assert losses[-1] < losses[0]
    assert_close((torch.tensor(first_losses) + torch.tensor(second_losses)) / 2, torch.tensor(losses))
    for ours, theirs, wanted in zip(first, second, expected, strict=True):
        assert torch.equal(ours, theirs)
        assert_close(ours, wanted)
    assert binaries == others and all(binaries) and any(cache.iterdir())
