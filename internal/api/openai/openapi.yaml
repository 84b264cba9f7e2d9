openapi: 3.0.3
info:
  title: agentvm sandbox API
  version: "1"
  description: |
    Sandboxes for agents, each a microVM. The routes tagged `openai` are OpenAI's containers API, and work with its
    official clients. The rest run code and commands in those containers. Times are Unix seconds. A request with an
    unknown field is refused, as is a list with an unknown parameter. A field that is null counts as absent.

    A container that has lost its VM is `stopped`, and boots again on its disk at the next request that needs it. Its earlier
    processes are then gone. The answers to such requests have the header `X-Sandbox-Restarted-At`, with the time of the boot,
    up to and including the first result of code or of a command, in which `restarted` is true.
servers:
  - url: /v1
security:
  - token: []
tags:
  - {name: openai, description: "OpenAI's containers API"}
  - {name: agentvm, description: Extensions}
paths:
  /containers:
    post:
      operationId: createContainer
      tags: [openai]
      summary: Create a container, and wait until it runs
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/CreateContainer"}}}
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listContainers
      tags: [openai]
      summary: List the token's containers
      parameters:
        - $ref: "#/components/parameters/limit"
        - $ref: "#/components/parameters/order"
        - $ref: "#/components/parameters/after"
        - {name: name, in: query, description: Only those with this name, schema: {type: string}}
      responses:
        "200":
          description: A page
          content: {application/json: {schema: {$ref: "#/components/schemas/ContainerList"}}}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    get:
      operationId: getContainer
      tags: [openai]
      summary: Get a container, without waking it or putting off its expiry
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteContainer
      tags: [openai]
      summary: Delete a container and its files
      responses:
        "200": {$ref: "#/components/responses/Deleted"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/files:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: createFile
      tags: [openai]
      summary: Upload a file to /mnt/data
      description: |
        The part's file name is the path below /mnt/data, and may have directories. A file that is there is replaced.
        OpenAI's `file_id` is refused, since there is no Files API to take it from.
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [file]
              properties: {file: {type: string, format: binary}}
      responses:
        "200": {$ref: "#/components/responses/File"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: listFiles
      tags: [openai]
      summary: List the regular files below /mnt/data, except in directories whose names start with a dot
      description: A page that is fetched within a minute of the one before continues the same listing.
      parameters:
        - $ref: "#/components/parameters/limit"
        - $ref: "#/components/parameters/order"
        - $ref: "#/components/parameters/after"
      responses:
        "200":
          description: A page
          content: {application/json: {schema: {$ref: "#/components/schemas/FileList"}}}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/files/{file_id}:
    parameters: [{$ref: "#/components/parameters/container_id"}, {$ref: "#/components/parameters/file_id"}]
    get:
      operationId: getFile
      tags: [openai]
      summary: Describe a file
      responses:
        "200": {$ref: "#/components/responses/File"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteFile
      tags: [openai]
      summary: Delete a file
      responses:
        "200": {$ref: "#/components/responses/Deleted"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/files/{file_id}/content:
    parameters: [{$ref: "#/components/parameters/container_id"}, {$ref: "#/components/parameters/file_id"}]
    get:
      operationId: getFileContent
      tags: [openai]
      summary: Download a file
      responses:
        "200":
          description: The bytes, as an attachment
          headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
          content: {application/octet-stream: {schema: {type: string, format: binary}}}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/code:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: runCode
      tags: [agentvm]
      summary: Run Python on the container's Jupyter kernel
      description: Runs take turns. An exception, an interrupt or a timeout is a result, and keeps the variables.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [code]
              properties:
                code: {type: string}
                timeout_seconds: {$ref: "#/components/schemas/Timeout"}
      responses:
        "200":
          description: What the run gave
          headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
          content: {application/json: {schema: {$ref: "#/components/schemas/CodeRun"}}}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/interrupt:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: interruptCode
      tags: [agentvm]
      summary: Raise KeyboardInterrupt in the code that is running, if any is
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/commands:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: runCommand
      tags: [agentvm]
      summary: Run a command
      description: Unless it is in the background, the command is killed if the client goes away.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/RunCommand"}}}
      responses:
        "200":
          description: The command, or with `stream` server-sent events whose data are each a CommandEvent
          headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
          content:
            application/json: {schema: {$ref: "#/components/schemas/Command"}}
            text/event-stream: {schema: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/commands/{command_id}:
    parameters:
      - $ref: "#/components/parameters/container_id"
      - {name: command_id, in: path, required: true, schema: {type: string}}
    get:
      operationId: getCommand
      tags: [agentvm]
      summary: Get a background command, with the end of its output so far
      responses:
        "200": {$ref: "#/components/responses/Command"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: killCommand
      tags: [agentvm]
      summary: Kill a background command, and all that it started
      responses:
        "200": {$ref: "#/components/responses/Command"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/terminal:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    get:
      operationId: openTerminal
      tags: [agentvm]
      summary: Open a terminal over WebSocket
      description: |
        Binary messages are keys one way and the screen the other. The client's text messages are
        `{"type":"resize","rows":50,"columns":132}` or `{"type":"input","text":"ls\n"}`. The server's only one is
        `{"type":"exit","exit_code":0}`, before it closes. A browser, which cannot set Authorization, offers the
        subprotocols `agentvm.terminal` and `bearer.TOKEN`.
      parameters:
        - {name: command, in: query, description: "For /bin/sh -c; bash or sh by default", schema: {type: string}}
        - {name: cwd, in: query, schema: {type: string}}
        - {name: rows, in: query, schema: {type: integer, minimum: 1, maximum: 65535, default: 24}}
        - {name: columns, in: query, schema: {type: integer, minimum: 1, maximum: 65535, default: 80}}
      responses:
        "101": {description: The WebSocket is open}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/ports/{port}/{path}:
    summary: An HTTP and WebSocket proxy to a port in the container
    description: |
      Any method is passed on. The container never sees `Authorization` or `Cookie`; to send it those, use
      `X-Sandbox-Authorization` and `X-Sandbox-Cookie`. Its `Set-Cookie` comes back as `X-Sandbox-Set-Cookie`, and a
      `Location` that leads out of the port as `X-Sandbox-Location`. A browser gives its pages an origin of their own.
    parameters:
      - $ref: "#/components/parameters/container_id"
      - {name: port, in: path, required: true, schema: {type: integer, minimum: 1, maximum: 65535}}
      - {name: path, in: path, required: true, description: "May be empty, or have slashes", schema: {type: string}}
    get: &proxied
      tags: [agentvm]
      responses:
        default: {description: "The container's answer, marked with `X-Sandbox-Response: true`, or else an Error"}
    head: *proxied
    post: *proxied
    put: *proxied
    patch: *proxied
    delete: *proxied
    options: *proxied
  /containers/{container_id}/suspend:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: suspendContainer
      tags: [agentvm]
      summary: Put the VM on disk until a request needs it
      description: |
        Its memory then outlasts a reboot of the node. While a caller waits for code, a command, a transfer or a port's
        answer, this is refused with 409.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties: {until: {type: integer, format: int64, description: When it wakes by itself}}
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/resume:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: resumeContainer
      tags: [agentvm]
      summary: Wake a container, and put off its expiry
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/fork:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: forkContainer
      tags: [agentvm]
      summary: Make a container with a copy of this one's files, processes, variables and secrets
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties: {name: {type: string, description: "The parent's by default"}}
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /usage:
    get:
      operationId: getUsage
      tags: [agentvm]
      summary: What the token's containers have used and cost, also those that are gone
      parameters:
        - {name: since, in: query, description: The start of the month in UTC by default, schema: {type: integer, format: int64, minimum: 0}}
        - {name: until, in: query, description: Exclusive; now by default, schema: {type: integer, format: int64, minimum: 0}}
      responses:
        "200":
          description: The sums
          content: {application/json: {schema: {$ref: "#/components/schemas/Usage"}}}
        default: {$ref: "#/components/responses/Error"}
  /mcp:
    post:
      operationId: mcp
      tags: [agentvm]
      summary: The Model Context Protocol, over streamable HTTP without sessions
      parameters:
        - {name: sandbox, in: query, description: The name of the container for calls that give no ID, schema: {type: string, default: mcp}}
      requestBody:
        required: true
        content: {application/json: {schema: {type: object}}}
      responses:
        default: {description: "As the protocol says, or an Error"}
  /openapi.yaml:
    get:
      operationId: getOpenAPI
      tags: [agentvm]
      summary: This document
      responses:
        "200":
          description: The document
          content: {application/yaml: {schema: {type: object}}}
        default: {$ref: "#/components/responses/Error"}
components:
  headers:
    RestartedAt:
      description: When the container booted again and lost its processes. Any answer from a route that needs its VM may have this.
      schema: {type: integer, format: int64}
  securitySchemes:
    token: {type: http, scheme: bearer, description: "From `agentvm token create`. The Unix socket needs none."}
  parameters:
    container_id: {name: container_id, in: path, required: true, schema: {type: string}}
    file_id:
      name: file_id
      in: path
      required: true
      description: "`cfile_` and the path below /mnt/data, in base64url without padding"
      schema: {type: string}
    limit: {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 100, default: 20}}
    order: {name: order, in: query, description: By `created_at`, schema: {type: string, enum: [asc, desc], default: desc}}
    after: {name: after, in: query, description: The last ID of the page before, schema: {type: string}}
  responses:
    Container:
      description: The container
      headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
      content: {application/json: {schema: {$ref: "#/components/schemas/Container"}}}
    File:
      description: The file
      headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
      content: {application/json: {schema: {$ref: "#/components/schemas/File"}}}
    Command:
      description: The command
      headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
      content: {application/json: {schema: {$ref: "#/components/schemas/Command"}}}
    Deleted:
      description: It is gone
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            required: [id, object, deleted]
            properties:
              id: {type: string}
              object: {type: string, enum: [container.deleted, container.file.deleted]}
              deleted: {type: boolean}
    Error:
      description: A refusal or a failure
      headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
      content:
        application/json:
          schema:
            type: object
            additionalProperties: false
            required: [error]
            properties: {error: {$ref: "#/components/schemas/Error"}}
  schemas:
    Error:
      type: object
      additionalProperties: false
      required: [message, type, param, code]
      properties:
        message: {type: string}
        type: {type: string, enum: [invalid_request_error, insufficient_quota, server_error]}
        param: {type: string, nullable: true}
        code:
          type: string
          description: |
            400 invalid_request, unsupported_parameter, container_expired, no_kernel; 401 invalid_api_key;
            402 payment_required; 403 forbidden; 404 not_found; 405 method_not_allowed; 408 request_timeout;
            409 container_busy; 413 too_large; 429 quota_exceeded; 500 internal_error;
            502 sandbox_failed, container_stopped, port_unreachable; 503 billing_unavailable
          enum:
            [invalid_request, unsupported_parameter, container_expired, no_kernel, invalid_api_key, payment_required,
            forbidden, not_found, method_not_allowed, request_timeout, container_busy, too_large, quota_exceeded,
            internal_error, sandbox_failed, container_stopped, port_unreachable, billing_unavailable]
    Timeout:
      type: number
      minimum: 0
      exclusiveMinimum: true
      description: The operator sets the default (300) and the limit (3600). Neither applies in the background.
    ExpiresAfter:
      type: object
      additionalProperties: false
      required: [anchor, minutes]
      properties:
        anchor: {type: string, enum: [last_active_at]}
        minutes: {type: integer, minimum: 1}
    CreateContainer:
      type: object
      additionalProperties: false
      required: [name]
      properties:
        name: {type: string, minLength: 1, maxLength: 256}
        expires_after: {$ref: "#/components/schemas/ExpiresAfter"}
        memory_limit: {type: string, description: "OpenAI's 1g, 4g, 16g or 64g, or any other size, such as 512m"}
        network_policy:
          type: object
          description: Without this or `policy`, the operator's default holds, which is no network unless it is changed.
          additionalProperties: false
          required: [type]
          properties:
            type: {type: string, enum: [disabled, allowlist]}
            allowed_domains:
              type: array
              description: Names, or wildcards such as `*.example`, on ports 80 and 443
              items: {type: string}
            domain_secrets:
              type: array
              description: The variable `name` gets a placeholder, which becomes `value` in HTTPS requests to `domain`.
              items:
                type: object
                additionalProperties: false
                required: [domain, name, value]
                properties: {domain: {type: string}, name: {type: string}, value: {type: string}}
        file_ids: {type: array, maxItems: 0, items: {type: string}, description: Not supported}
        skills: {type: array, maxItems: 0, items: {type: object}, description: Not supported}
        image: {type: string, description: "One of the operator's, by name"}
        template: {type: string, description: "One of the operator's, in place of an image"}
        policy: {type: string, description: "One of the operator's, with its credentials; `network_policy` narrows it"}
        idle_suspend: {type: string, description: "Suspend after this long idle, such as `90s`, or `off`"}
    Container:
      type: object
      additionalProperties: false
      required: [id, object, name, status, created_at, last_active_at]
      properties:
        id: {type: string}
        object: {type: string, enum: [container]}
        name: {type: string}
        status: {type: string, enum: [running, suspended, stopped, expired]}
        created_at: {type: integer, format: int64}
        last_active_at: {type: integer, format: int64}
        restarted_at: {type: integer, format: int64, description: "When it last booted again on its disk, and lost its processes"}
        expires_after: {$ref: "#/components/schemas/ExpiresAfter"}
        memory_limit: {type: string}
        network_policy:
          type: object
          additionalProperties: false
          required: [type]
          properties:
            type: {type: string, enum: [disabled, allowlist]}
            allowed_domains: {type: array, items: {type: string}}
        image: {type: string, description: The reference}
        template: {type: string}
        policy: {type: string}
        idle_suspend: {type: string}
        parent_id: {type: string, description: The container that this is a fork of}
    ContainerList:
      type: object
      additionalProperties: false
      required: [object, data, first_id, last_id, has_more]
      properties:
        object: {type: string, enum: [list]}
        data: {type: array, items: {$ref: "#/components/schemas/Container"}}
        first_id: {type: string, nullable: true}
        last_id: {type: string, nullable: true}
        has_more: {type: boolean}
    File:
      type: object
      additionalProperties: false
      required: [id, object, container_id, path, bytes, created_at, source]
      properties:
        id: {type: string}
        object: {type: string, enum: [container.file]}
        container_id: {type: string}
        path: {type: string}
        bytes: {type: integer, format: int64}
        created_at: {type: integer, format: int64, description: When it was last written}
        source: {type: string, enum: [user, assistant]}
    FileList:
      type: object
      additionalProperties: false
      required: [object, data, first_id, last_id, has_more]
      properties:
        object: {type: string, enum: [list]}
        data: {type: array, items: {$ref: "#/components/schemas/File"}}
        first_id: {type: string, nullable: true}
        last_id: {type: string, nullable: true}
        has_more: {type: boolean}
        truncated: {type: boolean, description: "There are more than the 10,000 files that can be listed"}
    CodeRun:
      type: object
      description: OpenAI's `code_interpreter_call`, and from `outcome` on, its parts one by one.
      additionalProperties: false
      required: [id, type, container_id, code, status, outputs, outcome, stdout, stderr, result, error, files, truncated, restarted]
      properties:
        id: {type: string}
        type: {type: string, enum: [code_interpreter_call]}
        container_id: {type: string}
        code: {type: string}
        status: {type: string, enum: [completed, failed, incomplete], description: "`incomplete` after an interrupt or timeout"}
        outputs:
          type: array
          items:
            oneOf:
              - type: object
                additionalProperties: false
                required: [type, logs]
                properties: {type: {type: string, enum: [logs]}, logs: {type: string}}
              - type: object
                additionalProperties: false
                required: [type, url]
                properties: {type: {type: string, enum: [image]}, url: {type: string, pattern: "^data:image/png;base64,"}}
        outcome: {type: string, enum: [completed, failed, interrupted, timed_out]}
        stdout: {type: string}
        stderr: {type: string}
        result: {type: string, nullable: true, description: The value of the last expression}
        error:
          type: object
          nullable: true
          additionalProperties: false
          required: [name, value, traceback]
          properties:
            name: {type: string}
            value: {type: string}
            traceback: {type: array, items: {type: string}}
        files: {type: array, description: Those that the run made or changed, items: {$ref: "#/components/schemas/File"}}
        truncated: {type: boolean}
        restarted: {type: boolean, description: "The kernel died or the container booted again, so earlier variables are gone"}
    RunCommand:
      type: object
      description: Give either `command` or `argv`.
      additionalProperties: false
      properties:
        command: {type: string, description: For /bin/sh -c}
        argv: {type: array, minItems: 1, items: {type: string}}
        cwd: {type: string, default: /mnt/data}
        env: {type: object, additionalProperties: {type: string}}
        stdin: {type: string}
        timeout_seconds: {$ref: "#/components/schemas/Timeout"}
        stream: {type: boolean}
        background: {type: boolean}
    Command:
      type: object
      additionalProperties: false
      required: [id, object, container_id, status, exit_code, stdout, stderr, truncated, restarted]
      properties:
        id: {type: string}
        object: {type: string, enum: [container.command]}
        container_id: {type: string}
        status: {type: string, enum: [running, completed, timed_out, killed]}
        exit_code: {type: integer, nullable: true, description: Null while it runs; 128 and the number after a signal}
        stdout: {type: string, description: Bytes that are not UTF-8 become U+FFFD}
        stderr: {type: string}
        truncated: {type: boolean, description: Only the end of the output is here}
        restarted: {type: boolean, description: "The container booted again before this request was served, so its earlier processes are gone"}
    CommandEvent:
      type: object
      description: The event's name is its `type`. The last is `exit`, with `command`, or `error`.
      additionalProperties: false
      required: [type]
      properties:
        type: {type: string, enum: [stdout, stderr, exit, error]}
        text: {type: string}
        command: {$ref: "#/components/schemas/Command"}
        error: {$ref: "#/components/schemas/Error"}
    Usage:
      type: object
      additionalProperties: false
      required: [object, token, since, until, currency, total, containers]
      properties:
        object: {type: string, enum: [usage]}
        token: {type: string}
        since: {type: integer, format: int64}
        until: {type: integer, format: int64}
        currency: {type: string}
        total: {$ref: "#/components/schemas/Amounts"}
        containers: {type: array, items: {$ref: "#/components/schemas/Amounts"}}
        incomplete: {type: boolean, description: "Some of the node's records could not be read"}
    Amounts:
      type: object
      additionalProperties: false
      required: [cost, running_seconds]
      properties:
        container_id: {type: string}
        cost: {type: number}
        running_seconds: {type: number}
        suspended_seconds: {type: number}
        vcpu_seconds: {type: number}
        gib_seconds: {type: number}
        used_cpu_seconds: {type: number}
        used_gib_seconds: {type: number}
        snapshot_gib_seconds: {type: number}
        sent_bytes: {type: integer, format: int64}
        received_bytes: {type: integer, format: int64}
        disk_read_bytes: {type: integer, format: int64}
        disk_written_bytes: {type: integer, format: int64}
