"""Spares the estimate of an `auto` layout the imports of a new interpreter."""

import copy
import multiprocessing
import os
import runpy
import subprocess
import sys
import traceback
from types import SimpleNamespace

from trainer.config.checks import apply_device_defaults, auto_keys
from trainer.planning import auto


def fork_estimates(config):
    """Call it before the rank has a process group or a probe, since the estimate must find neither."""
    if not auto_keys(apply_device_defaults(copy.deepcopy(config), config.backend.name)):
        return
    ours, theirs = multiprocessing.Pipe()
    pid = os.fork()
    if not pid:
        ours.close()
        _wait_and_estimate(theirs)
    theirs.close()

    def run(command, env, **options):
        auto.subprocess = subprocess  # the fork serves once
        ours.send((command, env))
        return subprocess.CompletedProcess(command, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), b"", b"")

    auto.subprocess = SimpleNamespace(run=run)


def _wait_and_estimate(line):
    try:
        (_, _, module, *arguments), environment = line.recv()
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.argv[1:] = arguments
        del sys.modules[module]
        runpy.run_module(module, run_name="__main__")
    except EOFError:  # the rank has ended without asking
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def start_an_interpreter(rank):
    """A `prepare` for the estimate as users get it."""
    auto.subprocess = subprocess
