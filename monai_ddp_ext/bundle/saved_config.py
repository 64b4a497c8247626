"""With `--tracking`, MONAI saves the config that it runs, tracking URI included, and uploads that to MLflow."""

import re
from pathlib import Path

from monai.bundle import ConfigParser

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.redaction import redact


def redact_saved_config(parser: ConfigParser) -> None:
    """Call it once the ranks have met: each of them writes the file."""
    # MONAI 1.3.0 has another key, and writes no file if the user has set that: it is then the user's own.
    key = "save_execute_config" if "save_execute_config" in parser else "execute_config"
    is_tracked = "is_not_rank0" in parser and isinstance(parser.get(key), str)
    if not (is_tracked and (path := Path(parser.get_parsed_content(key) or "")).is_file()):
        return
    if key == "save_execute_config" or re.fullmatch(r"config_\d+_\d+\.json", path.name):
        text = path.read_text(encoding="utf-8", errors="surrogateescape")
        if (redacted := redact(text)) != text:
            with replacing(path) as partial:
                partial.write_text(redacted, encoding="utf-8", errors="surrogateescape")
