"""One training, whichever integration asks for it.

In the parent, `run.run_training` locks the state folder, prepares the store, supervises the workers and judges how they
ended. In a worker, `context.WorkerContext` decides between resuming and starting anew, and records the end.
"""
