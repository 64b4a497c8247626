"""The garbage collections that a worker skips, and what a script must not notice of that."""


def test_nothing_is_collected_during_the_import_and_everything_can_be_after_it(attempts):
    library = attempts.job.state_dir / "library"
    library.mkdir()
    (library / "monai.py").write_text("import gc\nwas_enabled = gc.isenabled()\n")  # the real one takes seconds
    body = """
        import gc, weakref
        class Cycle:
            pass
        cycle = Cycle()
        cycle.itself, reference = cycle, weakref.ref(cycle)
        sys.path.insert(0, "library")
        import monai
        assert gc.isenabled() and not monai.was_enabled
        del cycle
        gc.collect()
        assert reference() is None
    """
    assert attempts(body, workers=1) is None


def test_a_worker_that_lost_its_peer_runs_its_exit_handlers_and_loses_no_line(attempts):
    body = """
        import atexit
        log = open(f"log_{rank}", "w")
        log.write("a line, ")
        atexit.register(lambda: log.write("and the last"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    """
    verdict = attempts(body, group=True)
    assert (verdict.cause, verdict.rank) == ("killed", 1)
    assert (attempts.job.state_dir / "log_0").read_text() == "a line, and the last"
