openapi: 3.0.3
info:
  title: kvhaul sidecar
  version: "1"
  description: |
    The API of `kvhaul serve`, on its unix socket. api.md explains how the calls fit together and
    how to get the arena. Answers may gain fields and codes. A request with an unknown field is
    refused, and a refused call changes nothing.
paths:
  /v1/offers:
    post:
      operationId: offer
      summary: Lend a request's blocks until the offer's event
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Offer"}}}
      responses:
        "201":
          description: The blocks are under a lease.
          content: {application/json: {schema: {$ref: "#/components/schemas/Offered"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Busy"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}
  /v1/holds:
    post:
      operationId: hold
      summary: Keep a producer's leases alive until a pull with the same id
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Hold"}}}
      responses:
        "202": {description: Accepted. The hold and its pull have one event.}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Busy"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}
  /v1/pulls:
    post:
      operationId: pull
      summary: Copy offered tokens into this host's blocks
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Pull"}}}
      responses:
        "202": {description: Accepted. Leave the blocks alone until the event.}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Busy"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}
  /v1/requests/{id}:
    delete:
      operationId: cancel
      summary: Ask for a request to end soon
      parameters:
        - $ref: "#/components/parameters/Incarnation"
        - {name: id, in: path, required: true, description: Percent-encoded., schema: {type: string}}
      responses:
        "204": {description: "Noted, whether or not the id is live. The blocks come back only with the event."}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Restarted"}
        "500": {$ref: "#/components/responses/Internal"}
  /v1/events:
    get:
      operationId: events
      summary: Acknowledge events and wait for more
      parameters:
        - $ref: "#/components/parameters/Incarnation"
        - name: after
          in: query
          description: The last event that the engine has acted on. It and those before it are forgotten.
          schema: {type: integer, format: int64, minimum: 0, default: 0}
        - name: wait_ms
          in: query
          description: How long to wait if there is no event. No wait lasts over 10 minutes.
          schema: {type: integer, format: int64, minimum: 0, default: 0}
      responses:
        "200":
          description: The oldest events that have not been acknowledged.
          content: {application/json: {schema: {$ref: "#/components/schemas/Events"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Restarted"}
        "500": {$ref: "#/components/responses/Internal"}
  /v1/status:
    get:
      operationId: status
      summary: The host's present state
      responses:
        "200":
          description: The status.
          content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}
        "500": {$ref: "#/components/responses/Internal"}

components:
  parameters:
    Incarnation:
      name: Kvhaul-Incarnation
      in: header
      required: true
      description: The line that came with the arena's descriptor, without its newline.
      schema: {type: string}

  responses:
    Invalid:
      description: "`invalid`: the call is malformed or over a limit."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Conflict:
      description: "`conflict`: a live request has the id, the key or a block. `restarted`: the incarnation is not this sidecar's."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Restarted:
      description: "`restarted`: the incarnation is not this sidecar's."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    TooLarge:
      description: "`too_large`: the body is over 16 MiB."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Busy:
      description: "`busy`: 65,536 ids are live, or 1,024 peers are in use."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Internal:
      description: "`internal`: a bug in the sidecar."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Shutdown:
      description: "`shutdown`: the sidecar is draining."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}

  schemas:
    ID:
      description: The engine's name for a request, of 1 to 512 bytes. It is free again once its event is acknowledged.
      type: string
      minLength: 1
      maxLength: 512
    Blocks:
      description: The request's block table from token 0. An entry that holds none of the tokens in question may be -1.
      type: array
      items: {type: integer, minimum: -1}
    SkipTokens:
      description: The first token in question.
      type: integer
      minimum: 0
      default: 0
    Key:
      type: string
      pattern: "^[0-9a-fA-F]{32,256}$"
    Timeout:
      description: Without it, or with 0, the config's timeout applies.
      type: integer
      format: int64
      minimum: 0
      maximum: 2592000000
    Tickets:
      description: One for each of the producer's ranks, in any order.
      type: array
      minItems: 1
      maxItems: 1024
      items: {$ref: "#/components/schemas/Ticket"}
    Ticket:
      type: object
      additionalProperties: false
      required: [address, key]
      properties:
        address: {type: string, description: The producer's host:port.}
        key: {$ref: "#/components/schemas/Key"}
        incarnation: {type: string, description: Left out of a ticket that was written ahead of its offer.}
    Offer:
      type: object
      additionalProperties: false
      required: [id, blocks, tokens]
      properties:
        id: {$ref: "#/components/schemas/ID"}
        blocks: {$ref: "#/components/schemas/Blocks"}
        tokens: {type: integer, minimum: 0, description: One past the last token offered.}
        skip_tokens: {$ref: "#/components/schemas/SkipTokens"}
        key: {$ref: "#/components/schemas/Key"}
    Offered:
      type: object
      required: [ticket]
      properties:
        ticket: {$ref: "#/components/schemas/Ticket"}
    Hold:
      type: object
      additionalProperties: false
      required: [id, tickets]
      properties:
        id: {$ref: "#/components/schemas/ID"}
        tickets: {$ref: "#/components/schemas/Tickets"}
        timeout_ms: {$ref: "#/components/schemas/Timeout"}
    Pull:
      type: object
      additionalProperties: false
      required: [id, tickets, blocks]
      properties:
        id: {$ref: "#/components/schemas/ID"}
        tickets: {$ref: "#/components/schemas/Tickets"}
        blocks: {$ref: "#/components/schemas/Blocks"}
        tokens: {type: integer, minimum: 0, description: "One past the last token pulled. Without it, the offer's."}
        skip_tokens: {$ref: "#/components/schemas/SkipTokens"}
        timeout_ms: {$ref: "#/components/schemas/Timeout"}
    Events:
      type: object
      required: [events]
      properties:
        events: {type: array, maxItems: 4096, items: {$ref: "#/components/schemas/Event"}}
    Event:
      type: object
      required: [seq, id, op, status]
      properties:
        seq: {type: integer, format: int64, minimum: 1}
        id: {$ref: "#/components/schemas/ID"}
        op: {type: string, enum: [offer, pull]}
        status: {type: string, enum: [ok, failed]}
        code: {type: string, description: Why it failed. Treat an unknown code as any other failure.}
        cause: {type: string, description: The same as a sentence for people.}
        transport: {type: string, description: "What carried a pull, with commas between several."}
        bytes: {type: integer, format: int64, description: What a pull that ended ok wrote.}
        invalid_blocks: {type: array, items: {type: integer}, description: The blocks that a failed pull was to write.}
    Status:
      type: object
      required: [name, incarnation, address, arena_bytes, huge_pages, draining, features, transports, peers, live]
      properties:
        name: {type: string}
        incarnation: {type: string}
        address: {type: string, description: The address in this host's tickets.}
        arena_bytes: {type: integer, format: int64}
        huge_pages: {type: boolean}
        huge_pages_detail: {type: string, description: Why the arena is on small pages.}
        draining: {type: boolean}
        features: {type: array, items: {type: string}}
        transports: {type: array, items: {$ref: "#/components/schemas/TransportStatus"}}
        peers: {type: array, items: {$ref: "#/components/schemas/PeerStatus"}}
        live: {$ref: "#/components/schemas/Live"}
    TransportStatus:
      type: object
      required: [name, state, pid, restarts, version, detail]
      properties:
        name: {type: string}
        state: {type: string, enum: [starting, ready, down]}
        pid: {type: integer, description: 0 unless the plugin is ready.}
        restarts: {type: integer}
        version: {type: string}
        detail: {type: string, description: "The plugin's own line, or why it is not ready."}
    PeerStatus:
      description: A producer that this host has a link to.
      type: object
      required: [address, name, transport]
      properties:
        address: {type: string}
        name: {type: string}
        transport: {type: string, description: The one last used.}
        detail: {type: string, description: Why a preferred transport was passed over.}
    Live:
      description: Requests that have not ended.
      type: object
      required: [offers, holds, pulls]
      properties:
        offers: {type: integer}
        holds: {type: integer}
        pulls: {type: integer}
    Refusal:
      type: object
      required: [error]
      properties:
        error: {$ref: "#/components/schemas/Error"}
    Error:
      type: object
      required: [code, message]
      properties:
        code: {type: string, description: "invalid, conflict, restarted, too_large, busy, internal or shutdown."}
        message: {type: string}
