"""Why a training failed, and whether one can start: causes, logs, reports and checks. Never imports torch."""
