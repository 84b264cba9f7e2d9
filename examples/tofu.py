"""Applies data/main.tf with OpenTofu, which signs with dummy AWS keys.

The operator's policy `cloud` (see cloud.yaml) re-signs each request with the real keys, outside the VM.
"""

import argparse

from sandbox import Sandbox, client, data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bucket", help="an S3 bucket that exists; it gets index.html and example.tfstate")
parser.add_argument("--region", default="eu-west-1")
parser.add_argument("--endpoint", help="the https URL of an S3-compatible store to use in place of Amazon's")
args = parser.parse_args()

env = {"AWS_REGION": args.region, "AWS_EC2_METADATA_DISABLED": "true", "TF_VAR_bucket": args.bucket}
if args.endpoint:
    env["TF_VAR_endpoint"] = args.endpoint

container = client.containers.create(name="tofu", extra_body={"image": "tofu", "policy": "cloud"})
with Sandbox(container.id) as box:
    box.upload(data / "main.tf")
    print("The sandbox's key:", box.shell("echo $AWS_ACCESS_KEY_ID"))
    box.shell("tofu init -no-color", env=env)
    print(box.shell("tofu apply -no-color -auto-approve", env=env))
