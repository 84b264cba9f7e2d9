openapi: 3.0.3
info:
  title: agentvm sandbox API
  version: "1"
  description: |
    Sandboxes for agents, each a microVM. The routes tagged `openai` are OpenAI's containers API, and work with its
    official clients. The rest run code and commands in those containers. Times are Unix seconds. A request with an
    unknown field is refused, as is a list with an unknown parameter. A field that is null counts as absent.

    A container that has lost its VM is `stopped`, and reboots from its disk at the next request that needs the VM. Its earlier
    processes are then gone. Responses to such requests carry the header `X-Sandbox-Restarted-At`, with the time of the boot,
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
        - {name: name, in: query, description: List only the containers with this name, schema: {type: string}}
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
      summary: Get a container, without waking it or delaying its expiry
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
        The part's file name is the path below /mnt/data, and may include directories. An existing file is replaced.
        OpenAI's `file_id` is refused, because this server has no Files API.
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
      description: A page that is fetched within a minute of the previous page comes from the same listing, and does not show later changes.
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
      description: A run waits for any earlier run to finish. An exception, an interrupt or a timeout gives status 200, and the variables are kept.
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
          description: The result of the run
          headers: {X-Sandbox-Restarted-At: {$ref: "#/components/headers/RestartedAt"}}
          content: {application/json: {schema: {$ref: "#/components/schemas/CodeRun"}}}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/interrupt:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: interruptCode
      tags: [agentvm]
      summary: Raise KeyboardInterrupt in any code that is running
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/commands:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: runCommand
      tags: [agentvm]
      summary: Run a command
      description: The command is killed if the client disconnects, unless it is a background command.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/RunCommand"}}}
      responses:
        "200":
          description: The command's result. With `stream`, server-sent events, each with a CommandEvent as its data.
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
      summary: Kill a background command and every process that it started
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
        Binary messages carry the client's input and the terminal's output. The client's text messages are
        `{"type":"resize","rows":50,"columns":132}` or `{"type":"input","text":"ls\n"}`. The server's only text message is
        `{"type":"exit","exit_code":0}`, before it closes. A browser, which cannot set Authorization, offers the
        subprotocols `agentvm.terminal` and `bearer.TOKEN`.
      parameters:
        - {name: command, in: query, description: "A command to run with /bin/sh -c. The default is an interactive bash or sh.", schema: {type: string}}
        - {name: cwd, in: query, schema: {type: string}}
        - {name: rows, in: query, schema: {type: integer, minimum: 1, maximum: 65535, default: 24}}
        - {name: columns, in: query, schema: {type: integer, minimum: 1, maximum: 65535, default: 80}}
      responses:
        "101": {description: The WebSocket is open}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/ports/{port}/{path}:
    summary: An HTTP and WebSocket proxy to a port in the container
    description: |
      Any method is passed on. The container never sees `Authorization` or `Cookie`; to send those headers, use
      `X-Sandbox-Authorization` and `X-Sandbox-Cookie`. Its `Set-Cookie` comes back as `X-Sandbox-Set-Cookie`, and a
      `Location` that points anywhere but this port as `X-Sandbox-Location`. In a browser, its pages get an opaque origin.
    parameters:
      - $ref: "#/components/parameters/container_id"
      - {name: port, in: path, required: true, schema: {type: integer, minimum: 1, maximum: 65535}}
      - {name: path, in: path, required: true, description: "May be empty, or contain slashes", schema: {type: string}}
    get: &proxied
      tags: [agentvm]
      responses:
        default: {description: "The container's response, marked with `X-Sandbox-Response: true`, or else an Error"}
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
      summary: Save the VM to disk until a request needs it
      description: |
        The saved memory survives a reboot of the node. While a caller waits for code, a command, a file transfer or a port's
        response, a suspend is refused with 409.
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties: {until: {type: integer, format: int64, description: When to wake the container without a request}}
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/resume:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: resumeContainer
      tags: [agentvm]
      summary: Wake a container, and delay its expiry
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /containers/{container_id}/fork:
    parameters: [{$ref: "#/components/parameters/container_id"}]
    post:
      operationId: forkContainer
      tags: [agentvm]
      summary: Create a container with a copy of this container's files, processes, variables and secrets
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties: {name: {type: string, description: "The default is the parent's name"}}
      responses:
        "200": {$ref: "#/components/responses/Container"}
        default: {$ref: "#/components/responses/Error"}
  /usage:
    get:
      operationId: getUsage
      tags: [agentvm]
      summary: Get the usage and cost of the token's containers, including deleted containers
      parameters:
        - {name: since, in: query, description: The start of the month in UTC by default, schema: {type: integer, format: int64, minimum: 0}}
        - {name: until, in: query, description: Exclusive; now by default, schema: {type: integer, format: int64, minimum: 0}}
      responses:
        "200":
          description: The total and each container's usage
          content: {application/json: {schema: {$ref: "#/components/schemas/Usage"}}}
        default: {$ref: "#/components/responses/Error"}
  /mcp:
    post:
      operationId: mcp
      tags: [agentvm]
      summary: The Model Context Protocol, over streamable HTTP without sessions
      parameters:
        - {name: sandbox, in: query, description: The name of the default container for tool calls without a sandbox_id, schema: {type: string, default: mcp}}
      requestBody:
        required: true
        content: {application/json: {schema: {type: object}}}
      responses:
        default: {description: "An MCP response, or an Error"}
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
      description: When the container rebooted and lost its processes. Any route that needs the VM may send this header.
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
    after: {name: after, in: query, description: The last ID of the previous page, schema: {type: string}}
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
      description: The container or file has been deleted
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
      description: The operator sets the default (300) and the limit (3600). Neither applies to a background command.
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
          description: Without this or `policy`, the operator's default policy applies. Unless the operator has changed it, it allows no traffic.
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
              description: The environment variable `name` gets a placeholder, which is replaced with `value` in HTTPS requests to `domain`.
              items:
                type: object
                additionalProperties: false
                required: [domain, name, value]
                properties: {domain: {type: string}, name: {type: string}, value: {type: string}}
        file_ids: {type: array, maxItems: 0, items: {type: string}, description: Not supported}
        skills: {type: array, maxItems: 0, items: {type: object}, description: Not supported}
        image: {type: string, description: "The name of an image that the operator offers"}
        template: {type: string, description: "The name of a template that the operator offers, in place of an image"}
        policy: {type: string, description: "The name of a policy that the operator offers, with its credentials. `network_policy` narrows it."}
        idle_suspend: {type: string, description: "How long the container may be idle before it is suspended, such as `90s`, or `off`"}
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
        restarted_at: {type: integer, format: int64, description: "When the container last rebooted from its disk and lost its processes"}
        expires_after: {$ref: "#/components/schemas/ExpiresAfter"}
        memory_limit: {type: string}
        network_policy:
          type: object
          additionalProperties: false
          required: [type]
          properties:
            type: {type: string, enum: [disabled, allowlist]}
            allowed_domains: {type: array, items: {type: string}}
        image: {type: string, description: The image's reference}
        template: {type: string}
        policy: {type: string}
        idle_suspend: {type: string}
        parent_id: {type: string, description: The container from which this container was forked}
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
      description: OpenAI's `code_interpreter_call`. The fields from `outcome` on are extensions, which give each output separately.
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
        files: {type: array, description: The files that the run created or changed, items: {$ref: "#/components/schemas/File"}}
        truncated: {type: boolean}
        restarted: {type: boolean, description: "The kernel died or the container rebooted, so earlier variables are gone"}
    RunCommand:
      type: object
      description: Give either `command` or `argv`.
      additionalProperties: false
      properties:
        command: {type: string, description: "A shell command, run with /bin/sh -c"}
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
        exit_code: {type: integer, nullable: true, description: Null while the command runs; 128 plus the signal's number if a signal ended it}
        stdout: {type: string, description: Bytes that are not UTF-8 become U+FFFD}
        stderr: {type: string}
        truncated: {type: boolean, description: Only the end of the output is included}
        restarted: {type: boolean, description: "The container rebooted before this request was served, so its earlier processes are gone"}
    CommandEvent:
      type: object
      description: The event's name is its `type`. The last event is either `exit`, which carries `command`, or `error`.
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
