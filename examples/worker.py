"""Sends each line of standard input to a background job, and suspends the job's VM between lines.

The job, data/count_words.py, keeps its counts only in memory. An empty line or the end of the input stops the job.
"""

import sys
import time

from sandbox import Sandbox, client, data

container = client.containers.create(name="worker", extra_body={"image": "interpreter"})
with Sandbox(container.id) as box:
    box.upload(data / "count_words.py")
    box.shell("mkfifo /tmp/turns /tmp/answers")
    job = box.call("POST", "commands", command="python3 count_words.py", background=True)

    while line := sys.stdin.readline().strip():
        # Any request that needs the VM wakes it.
        answer = box.shell("cat >/tmp/turns; cat /tmp/answers", stdin=line)
        status = box.call("POST", "suspend")["status"]
        print(f"{answer}; the sandbox is {status}", flush=True)

    box.shell(": >/tmp/turns")
    while (job := box.call("GET", f"commands/{job['id']}"))["status"] == "running":
        time.sleep(0.2)
    if job["exit_code"] != 0:
        sys.exit(f"the job failed:\n{job['stderr']}")
    print("The report:", box.download("report.json").decode())
