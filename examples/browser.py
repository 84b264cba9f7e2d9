"""Takes a screenshot of one site with headless Chromium, and shows that a second site is blocked.

The screenshot is saved as screenshot.png.
"""

import argparse
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

from sandbox import Sandbox, client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("allowed", help="a URL whose host the sandbox may reach")
parser.add_argument("other", help="a URL on another host")
args = parser.parse_args()
host = urlsplit(args.allowed).hostname or parser.error("the allowed URL needs a scheme and a host")

container = client.containers.create(
    name="browser",
    network_policy={"type": "allowlist", "allowed_domains": [host]},
    extra_body={"image": "browser"},
)
with Sandbox(container.id) as box:
    # There is no --no-sandbox here: the image runs Chromium as an ordinary user.
    box.shell('chromium --window-size=800,600 --screenshot=screenshot.png "$URL"', env={"URL": args.allowed})
    Path("screenshot.png").write_bytes(box.download("screenshot.png"))
    print(f"{args.allowed}: saved screenshot.png")

    run = box.call("POST", "commands", command='chromium --dump-dom "$URL"', env={"URL": args.other})
    error = re.search(r"ERR_[A-Z_]+", run["stderr"] + run["stdout"]) or sys.exit(f"{args.other} was not refused")
    print(f"{args.other}: {error[0]}")
