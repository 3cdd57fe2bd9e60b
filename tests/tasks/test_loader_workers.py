import multiprocessing
import os
import signal
import time
from functools import partial

import pytest
from torch.utils.data import DataLoader, Dataset

from gossipfl.tasks.loader_workers import own_message, start_worker


class Signalling(Dataset):
    """Its worker gets a signal in the middle of each sample."""

    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 3

    def __getitem__(self, index):
        os.kill(os.getpid(), self.number)
        time.sleep(0)
        return f"{os.environ['WORKER']}-{index}"


def name_worker(index):
    os.environ["WORKER"] = f"worker{index}"


def loader(data, **more):
    return DataLoader(data, None, num_workers=1, worker_init_fn=partial(start_worker, name_worker), **more)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_does_not_cut_a_worker_short(number):
    assert list(loader(Signalling(number))) == ["worker0-0", "worker0-1", "worker0-2"]


def test_a_worker_that_nobody_shuts_down_still_obeys_sigterm():
    others, kept = set(multiprocessing.active_children()), loader(["a"], persistent_workers=True)
    assert list(kept) == ["a"]
    (worker,) = set(multiprocessing.active_children()) - others
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def test_a_workers_error_is_read_without_its_traceback_or_type():
    with pytest.raises(ValueError, match="Original Traceback") as caught:
        list(loader(["a"], collate_fn=int))
    assert own_message(caught.value) == "invalid literal for int() with base 10: 'a'"
