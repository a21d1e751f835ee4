"""A round's updates, which may be gigabytes, are freed as it ends and not by a later garbage collection."""

import gc

from fedledger.protocol.update import Updates

from support.projects import DIGITS, VALIDATION, project, run_here


def test_no_reference_cycle_keeps_a_rounds_updates(tmp_path):
    config = project(tmp_path, "nodes = 4\nrounds = 4", DIGITS, VALIDATION)
    gc.collect()
    before = sum(type(tracked) is Updates for tracked in gc.get_objects())
    gc.disable()
    try:
        run_here(config)
        # Compiling a kernel leaves a cycle through the stack, once.
        assert sum(type(tracked) is Updates for tracked in gc.get_objects()) <= before + 1
    finally:
        gc.enable()
