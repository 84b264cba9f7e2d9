"""Has Codex change a Node project, then builds, tests, previews and pushes it.

GIT_TOKEN and MODEL_KEY come from this program's environment. The sandbox gets only placeholders for them.
"""

import argparse
import os
import sys
import time
from urllib.parse import urlsplit

from sandbox import Sandbox, client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repository", required=True, help="an https URL")
parser.add_argument("--mirror", required=True, help="the URL of an npm registry")
parser.add_argument("--model-api", required=True, help="the https base URL of a Responses API")
parser.add_argument("--model", required=True)
parser.add_argument("--branch", default="agent", help="where the change is pushed")
parser.add_argument("--port", type=int, default=3000, help="where `npm start` listens")
parser.add_argument("task")
args = parser.parse_args()


def host(url: str) -> str:
    return urlsplit(url).hostname or parser.error(f"{url} needs a scheme and a host")


def secret(name: str) -> str:
    return os.environ.get(name) or parser.error(f"set {name}")


SET_UP = """
git config --global credential.helper '!f() { echo username=x-access-token; echo "password=$GIT_TOKEN"; }; f'
git config --global user.name Agent
git config --global user.email agent@example.test
git clone "$REPOSITORY" project
"""

# The VM is the sandbox, so Codex's built-in sandbox is turned off.
CODEX = """
codex exec --dangerously-bypass-approvals-and-sandbox --model "$MODEL" -c analytics.enabled=false \
    -c features.plugins=false -c model_provider=ours \
    -c "model_providers.ours={name='ours', base_url='$MODEL_API', env_key='MODEL_KEY'}" -- "$TASK"
"""

in_project = {
    "cwd": "project",
    "env": {
        "npm_config_registry": args.mirror,
        "npm_config_update_notifier": "false",
        "MODEL_API": args.model_api,
        "MODEL": args.model,
        "TASK": args.task,
        "BRANCH": args.branch,
    },
}

container = client.containers.create(
    name="coding",
    network_policy={
        "type": "allowlist",
        "allowed_domains": sorted({host(args.repository), host(args.mirror), host(args.model_api)}),
        "domain_secrets": [
            {"domain": host(args.repository), "name": "GIT_TOKEN", "value": secret("GIT_TOKEN")},
            {"domain": host(args.model_api), "name": "MODEL_KEY", "value": secret("MODEL_KEY")},
        ],
    },
    extra_body={"image": "coding"},
)
with Sandbox(container.id) as box:
    box.shell(SET_UP, env={"REPOSITORY": args.repository})
    print(box.shell("npm install --no-audit --no-fund", **in_project))
    print("Codex:", box.shell(CODEX, **in_project))
    print(box.shell("npm run build && npm test", **in_project))

    server = box.call("POST", "commands", command="npm start", background=True, **in_project)
    # Until the server listens, responses come from agentvm's proxy and lack this header.
    while "X-Sandbox-Response" not in (page := box.http.get(f"ports/{args.port}/")).headers:
        server = box.call("GET", f"commands/{server['id']}")
        if server["status"] != "running":
            sys.exit(f"the dev server ended:\n{server['stdout']}{server['stderr']}")
        time.sleep(1)
    print("The dev server says:", page.text)
    box.call("DELETE", f"commands/{server['id']}")

    box.shell('git add --all && git commit --message "$TASK" && git push origin "HEAD:$BRANCH"', **in_project)
    print("Pushed to", args.branch)
