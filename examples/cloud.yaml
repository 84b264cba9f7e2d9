# For tofu.py, as /etc/agentvm/policies/cloud.yaml. The secret's format is that of ~/.aws/credentials.
version: 1
credentials:
  - aws: {file: /etc/agentvm/secrets/aws}
    hosts: ["*.amazonaws.com"]
    services: [s3]
