"""Other threads and interrupts, for tests."""

import contextlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


@contextlib.contextmanager
def meanwhile(device, *jobs):
    """Repeats each job on a thread of its own, and on a GPU a stream, while the block runs. Their errors are raised."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat(job):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            job()
            while not done.wait(1e-4):
                job()

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(jobs)) as pool:
        sys.setswitchinterval(1e-5)
        try:
            futures = [pool.submit(repeat, job) for job in jobs]
            yield
        finally:
            done.set()
            sys.setswitchinterval(interval)
        for future in futures:
            future.result()
    if device == "cuda":
        torch.cuda.synchronize()


def interrupted(call, count, *files):
    """Runs `call` with a Ctrl-C at one of the points in `files` where Python delivers one: as a function starts, or a
    built-in one returns. `count` points pass first. It tells whether there were that many.
    """
    points = itertools.count()

    def profile(frame, event, argument):
        if event == "call" and sys.version_info < (3, 11) and frame.f_lasti >= 0:
            return  # A generator resumes. An exception from here would skip its handlers, which a signal's does not.
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files) and next(points) == count:
            raise KeyboardInterrupt

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(previous)
    return False
