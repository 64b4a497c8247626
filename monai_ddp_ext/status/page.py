"""`progress.html`: one file, which fetches nothing."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from monai_ddp_ext.status import words
from monai_ddp_ext.status.chart import chart
from monai_ddp_ext.status.files import GENERATOR, LOST_AFTER
from monai_ddp_ext.status.words import Status

_STYLE = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
# A job that is killed outright cannot say so in its page.
_SCRIPT = (
    "const note = document.getElementById('stale');"
    f"note.hidden = Date.now() / 1000 - note.dataset.updated < {LOST_AFTER};"
)
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_POLICY = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'"
_SECONDS = 5


def render(status: Status) -> str:
    is_running, title = status["status"] == "running", "/".join(Path(status["folder"]).parts[-2:])
    body = [
        _stale_note(status) * is_running,
        _bar(status),
        _failure(status),
        f"<dl>{''.join(_fact(*each) for each in words.facts(status).items())}</dl>",
        f'<div class="columns">{_charts(status)}</div>',
        *(_section(heading, f"<ul>{_tags('li', items)}</ul>") for heading, items in words.lists(status).items()),
        _table("Workers", words.WORKER_COLUMNS, words.worker_rows(status)),
        _model(status),
        _tag("footer", f"{status['folder']} · written at {words.clock(status['updated'])}"),
    ]
    return _document(title, status["status"], words.headline(status), body)


def render_request(model: str, error: str | None) -> str:
    """For a training that has no status: it has only been asked for, or it failed before it could write one."""
    if error is None:
        return _document(model, "running", "running (starting)", [_tag("p", "The app is being loaded for training.")])
    parts = _tag("h2", "Training could not be started.") + _tag("pre", error)
    return _document(model, "failed", "failed", [f'<section class="failure">{parts}</section>'])


def _document(title: str, state: str, headline: str, body: Sequence[str]) -> str:
    head = [
        f'<meta charset="utf-8"><meta name="generator" content="{GENERATOR}">',
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f'<meta http-equiv="refresh" content="{_SECONDS}">' * (state == "running"),
        f"{_tag('title', ': '.join((state, title)))}<style>{_STYLE}</style>",
    ]
    header = f"<header>{_tag('h1', title)}{_tag('b', headline, state)}</header>"
    return f'<!doctype html>\n<html lang="en"><head>{"".join(head)}</head><body>{header}{"".join(body)}</body></html>\n'


def _tag(name: str, text: object, kind: str = "") -> str:
    """Every text of the page goes through here, or through `escape`."""
    attribute = f' class="{escape(kind)}"' * bool(kind)
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def _tags(name: str, texts: Iterable[object]) -> str:
    return "".join(_tag(name, text) for text in texts)


def _fact(heading: str, text: str) -> str:
    return f"<div>{_tag('dt', heading)}{_tag('dd', text)}</div>"


def _section(heading: str, content: str) -> str:
    return f"<section>{_tag('h2', heading)}{content}</section>"


def _table(heading: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = "".join(f"<tr>{_tags('td', row)}</tr>" for row in rows)
    return _section(heading, f"<table><tr>{_tags('th', columns)}</tr>{lines}</table>") * bool(rows)


def _stale_note(status: Status) -> str:
    text = "This page is no longer being written. The job may have been killed: monai-ddp status tells."
    note = f'<p id="stale" class="failure" data-updated="{float(status["updated"]):.0f}" hidden>{text}</p>'
    return f"{note}<script>{_SCRIPT}</script>"


def _bar(status: Status) -> str:
    if not (status["epochs"] and status["epoch"]):
        return ""
    done = status["epoch"] - 1 + (status["step"] / status["steps"] if status["steps"] else 0)
    return f'<progress max="{status["epochs"]:d}" value="{done:.4f}"></progress>'


def _failure(status: Status) -> str:
    what, evidence, remedy = [*words.failure(status), "", "", ""][:3]
    parts = _tag("h2", what) + _tag("pre", evidence) * bool(evidence) + _tag("p", remedy) * bool(remedy)
    return f'<section class="failure">{parts}</section>' * bool(what)


def _charts(status: Status) -> str:
    titles = {"loss": "Training loss", "score": f"Validation: {(status['score'] or {}).get('name')}"}
    curves = ((titles[name], points) for name, points in status["curves"].items() if points)
    return "".join(chart(title, points, status["epoch"], status["resumes"]) for title, points in curves)


def _model(status: Status) -> str:
    """For MONAI Label."""
    model = status.get("model") or {"rounds": [], "lowest": []}
    rounds = [
        (each["version"], each["time"], each["name"] or "-", _score(each["score"]), each["state"])
        for each in model["rounds"]
    ]
    lowest = [(each["case"], _score(each["score"])) for each in model["lowest"]]
    tables = (
        _table("Rounds", ("Version", "Time", "Name", "Score", ""), rounds),
        _table("Validation cases with the lowest scores", ("Case", "Score"), lowest),
    )
    return f'<div class="columns">{"".join(tables)}</div>'


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
