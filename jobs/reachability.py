#!/usr/bin/env python3
"""`reach run` as a Ray job. It takes the same arguments, and with none runs the sample study.

ray job submit jobs/reachability.py
ray job submit --working-dir . -- python jobs/reachability.py STUDY.yaml --out s3://BUCKET/STUDY
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    # Ray runs this under the head's PATH, which lacks .venv unless that was activated.
    python = CHECKOUT / ".venv" / "bin" / "python"
    if find_spec("ray") is None and python.exists() and Path(sys.prefix) != python.parents[1]:
        os.execv(python, [str(python), *sys.argv])
    sys.path.insert(0, str(CHECKOUT))
    from pipeline.cli.main import main

    main(["run", *sys.argv[1:]])
