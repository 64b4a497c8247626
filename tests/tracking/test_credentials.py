"""Passwords and tokens, in each form of URI. `handlers/test_mlflow_credentials.py` has whole trainings."""

import io
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monai_ddp_ext import redaction
from monai_ddp_ext.cli import main
from monai_ddp_ext.diagnose.logs.explain import explain
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.redaction import redact, redact_known, redact_uri, remember, without_secrets
from monai_ddp_ext.tracking.prepare import prepare_store

URIS = {
    "http://ada:SECRET@host:5000": "http://host:5000",
    "https://ada@lab:SECRET@host/mlflow": "https://host/mlflow",
    "https://SECRET@host": "https://host",
    "https://SECRET:@host": "https://host",
    "https://:SECRET@[::1]:5000": "https://[::1]:5000",
    "http://ada:SECRET/SECRET#SECRET@host": "http://host",
    "http://ada:SECRET%40SECRET'@host": "http://host",
    "postgresql+psycopg2://ada:SECRET@SECRET@host/db": "postgresql+psycopg2://host/db",
    "postgresql://host/db?user=ada@lab&password=SECRET": "postgresql://host/db?user=ada@lab",
    "postgresql://host/db?sslpassword=SECRET&sslmode=require": "postgresql://host/db?sslmode=require",
    "https://host/?access_token=SECRET.SECRET": "https://host/",
    "mssql+pyodbc:///?odbc_connect=UID%3Dada%3BPWD%3DSECRET": "mssql+pyodbc:///",
}
# No pattern can tell where these end, so only a process that knows the URI hides them.
ODD = ["http://ada:SECRET SECRET@host", 'http://ada:SECRET"SECRET@host', "http://ada:123/SECRET@host"]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})


@pytest.mark.parametrize("uri", URIS)
def test_a_uri_in_any_text(uri):
    assert without_secrets(uri) == URIS[uri]
    for text in (f"API request to {uri}/api/2.0 failed", repr({"uri": uri, "epochs": 1}), f"({uri})", redact_uri(uri)):
        assert "SECRET" not in redact(text)
    assert json.loads(redact(json.dumps({"uri": uri, "mail": "a@b"}))) == {"uri": redact(uri), "mail": "a@b"}


@pytest.mark.parametrize("uri", ODD)
def test_a_password_that_only_its_uri_explains(uri):
    assert remember(uri)
    assert "SECRET" not in redact(f"{uri} {[uri]} {json.dumps(uri)}") + without_secrets(uri)


def test_the_piece_of_a_password_that_a_library_takes_for_a_host_or_a_port():
    remember("postgresql://ada:FIRST@SECOND@host/db"), remember("http://ada:THIRD/FOURTH@host")
    quoted = "could not translate host name \"SECOND@host\"; Failed to parse: 'ada:THIRD'; Port 'THIRD'"
    assert not {"SECOND", "THIRD"} & set(redact(quoted).replace("'", " ").replace('"', " ").replace("@", " ").split())


def test_other_text_is_left_alone():
    remember("postgresql://mlflow:mlflow@host/mlflow")
    for text in (
        "mlflow at http://host:5000/#/experiments/1 by ada@lab",
        "['http://host:5000','ada@lab'] http://host:5000/a@b http://[::1]:5000/a@b",
        "file:///home/ada@lab/mlruns sqlite:///C:/Users/ada@lab/x.db?timeout=5 file://C:/ada@lab",
        "/api/2.0/metrics/get-history?run_id=1&metric_key=loss",
    ):
        assert redact(text) == text
    assert redact_known("https://data/x?sig=abc") == "https://data/x?sig=abc"
    assert not remember("file:///home/ada@lab/mlruns")


@pytest.mark.parametrize("uri", ["ada:SECRET@host:5000", "'http://ada:SECRET@host'", "my_sql://ada:SECRET@host/db"])
def test_a_uri_without_a_scheme_becomes_no_folder(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="does not begin with a scheme") as refusal:
        prepare_store(uri)
    assert "SECRET" not in str(refusal.value) and "host" in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("uri", ["postgresql://ada:SECRET@host/db", "ada:SECRET@host", *ODD])
def test_the_commands_quote_no_password(uri, store):
    for words in (["check", uri], ["repair", uri], ["restore", uri], ["migrate", str(store.root), "--to", uri]):
        result = CliRunner().invoke(main, ["mlflow", *words])
        assert result.exit_code == 2 and "host" in result.output and "SECRET" not in result.output


def test_explain_quotes_no_password():
    log = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: to http://ada:SECRET@host/api\n'
    assert explain(io.StringIO(log)).evidence == "OSError: to http://***@host/api"


SCRIPT = """
import logging, sys
if sys.argv[1] == "ours":
    from monai_ddp_ext.tracking.credentials import protect
    protect(sys.argv[2])
logging.basicConfig(level=logging.INFO)
uri, log = sys.argv[2], logging.getLogger("any")
log.info(f"Tracking URI: {uri}; 100%")
log.info("Request %d: %s", 1, {"tracking_uri": uri})
log.info(OSError(uri))
try:
    raise OSError(uri)
except OSError as error:
    log.exception("Failed")
    raise ValueError("the end") from error
"""


def test_log_records_and_uncaught_errors():
    uri = "http://ada:SECRET@host"
    stock, ours = (
        subprocess.run([sys.executable, "-c", SCRIPT, kind, uri], capture_output=True, text=True)
        for kind in ("stock", "ours")
    )
    assert stock.stderr.count(uri) == 5
    assert (ours.returncode, ours.stderr) == (1, stock.stderr.replace("ada:SECRET", "***"))
