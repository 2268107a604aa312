"""A submitted job's entrypoint when its overrides hold a secret. Ray shows a job's command, so they come in a file."""

import json
import sys
from pathlib import Path

from distrain.cli import main
from distrain.installed import PACKAGE
from distrain.ray.jobs.bundle import OVERRIDES

if __name__ == "__main__":
    sys.argv += json.loads(Path(PACKAGE).with_name(OVERRIDES).read_text())
    main()
