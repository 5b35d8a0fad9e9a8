openapi: 3.0.3
info:
  title: kvhaul sidecar
  version: "1"
  description: |
    The API of `kvhaul serve`, on its unix socket. api.md explains how the calls fit together and
    how to get the arena. Answers may gain fields and codes. A request with an unknown field is
    refused, unless that is in a ticket, and a refused call changes nothing.
paths:
  /v1/attach:
    post:
      operationId: attach
      summary: Become the sidecar's engine for as long as this connection stays open
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Attach"}}}
      responses:
        "201":
          description: No earlier request can touch the arena. Keep the connection open, and make no other call on it.
          content: {application/json: {schema: {$ref: "#/components/schemas/Attached"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}
  /v1/offers:
    post:
      operationId: offer
      summary: Lend a request's blocks until the offer's event
      parameters: [{$ref: "#/components/parameters/Incarnation"}, {$ref: "#/components/parameters/Engine"}]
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
  /v1/offers/{id}:
    put:
      operationId: extend
      summary: Add tokens to an open offer, and complete it unless it stays open
      parameters:
        - $ref: "#/components/parameters/Incarnation"
        - $ref: "#/components/parameters/Engine"
        - {name: id, in: path, required: true, description: Percent-encoded., schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Extension"}}}
      responses:
        "204": {description: The tokens can be read.}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "413": {$ref: "#/components/responses/TooLarge"}
        "429": {$ref: "#/components/responses/Busy"}
        "500": {$ref: "#/components/responses/Internal"}
  /v1/holds:
    post:
      operationId: hold
      summary: Keep a producer's leases alive until a pull with the same id
      parameters: [{$ref: "#/components/parameters/Incarnation"}, {$ref: "#/components/parameters/Engine"}]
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
  /v1/watches:
    post:
      operationId: watch
      summary: Have an event when the offers of a hold can be read whole
      parameters: [{$ref: "#/components/parameters/Incarnation"}, {$ref: "#/components/parameters/Engine"}]
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Watch"}}}
      responses:
        "202": {description: Its event follows.}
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
      parameters: [{$ref: "#/components/parameters/Incarnation"}, {$ref: "#/components/parameters/Engine"}]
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
  /v1/requests:
    get:
      operationId: requests
      summary: List the requests that have not ended, whoever made them
      parameters: [{$ref: "#/components/parameters/Incarnation"}, {$ref: "#/components/parameters/Engine"}]
      responses:
        "200":
          description: The requests.
          content: {application/json: {schema: {$ref: "#/components/schemas/Requests"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Internal"}
  /v1/requests/{id}:
    delete:
      operationId: cancel
      summary: Ask for a request to end soon
      parameters:
        - $ref: "#/components/parameters/Incarnation"
        - $ref: "#/components/parameters/Engine"
        - {name: id, in: path, required: true, description: Percent-encoded., schema: {type: string}}
      responses:
        "204": {description: "Noted, whether or not the id is live. The blocks come back only with the event."}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Internal"}
  /v1/events:
    get:
      operationId: events
      summary: Acknowledge events and wait for more
      parameters:
        - $ref: "#/components/parameters/Incarnation"
        - $ref: "#/components/parameters/Engine"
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
        "409": {$ref: "#/components/responses/Conflict"}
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
  /v1/reload:
    post:
      operationId: reload
      summary: Read the config file and the secrets again, and apply them whole or not at all
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      responses:
        "200":
          description: The status under the new config.
          content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}
  /v1/transports/{name}/restart:
    post:
      operationId: restartTransport
      summary: Replace one plugin's process, unless the new one cannot start
      parameters:
        - $ref: "#/components/parameters/Incarnation"
        - {name: name, in: path, required: true, schema: {type: string}}
      responses:
        "202": {description: The new process is ready. The old one ends when it has finished its reads.}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}
  /v1/drain:
    post:
      operationId: drain
      summary: Refuse new requests, and serve the live ones
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      responses:
        "204": {description: The sidecar is drained.}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Internal"}
    delete:
      operationId: undrain
      summary: Take new requests again
      parameters: [{$ref: "#/components/parameters/Incarnation"}]
      responses:
        "204": {description: The sidecar takes new requests.}
        "400": {$ref: "#/components/responses/Invalid"}
        "409": {$ref: "#/components/responses/Conflict"}
        "500": {$ref: "#/components/responses/Internal"}
        "503": {$ref: "#/components/responses/Shutdown"}

components:
  parameters:
    Incarnation:
      name: Kvhaul-Incarnation
      in: header
      required: true
      description: The line that came with the arena's descriptor, without its newline.
      schema: {type: string}
    Engine:
      name: Kvhaul-Engine
      in: header
      description: An attached engine's token.
      schema: {type: string}

  responses:
    Invalid:
      description: "`invalid`: the call is malformed or over a limit, or the config or plugin that it would bring in is refused."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Conflict:
      description: "`conflict`: a live request has the id, the key or a block; another engine is attached, or this one no longer is. `restarted`: the incarnation is not this sidecar's."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    TooLarge:
      description: "`too_large`: the body is over 16 MiB."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Busy:
      description: "`busy`: too many ids are live, blocks listed or peers in use."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Internal:
      description: "`internal`: a bug in the sidecar."
      content: {application/json: {schema: {$ref: "#/components/schemas/Refusal"}}}
    Shutdown:
      description: "`shutdown`: the sidecar is drained or shutting down."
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
    FirstBlock:
      type: integer
      minimum: 0
      description: The entry of the block table with which blocks begins. The earlier ones hold none of the tokens or, in a PUT, are offered already.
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
      description: One for each rank of each of the producer's stages, in any order.
      type: array
      minItems: 1
      maxItems: 1024
      items: {$ref: "#/components/schemas/Ticket"}
    Ticket:
      description: Pass it on whole. A field that this sidecar does not know is ignored.
      type: object
      required: [address, key]
      properties:
        address: {type: string, description: The producer's host:port.}
        key: {$ref: "#/components/schemas/Key"}
        incarnation: {type: string, description: Left out of a ticket that was written ahead of its offer.}
    Attach:
      type: object
      additionalProperties: false
      properties:
        name: {type: string, description: Shown in the status and to an engine that is refused.}
    Attached:
      type: object
      required: [engine]
      properties:
        engine: {type: string, description: The token for the header Kvhaul-Engine.}
    Groups:
      description: By the group's name. It takes the place of blocks, tokens and skip_tokens.
      type: object
      maxProperties: 1024
      additionalProperties: {$ref: "#/components/schemas/Extent"}
    Extent:
      type: object
      additionalProperties: false
      required: [blocks]
      properties:
        blocks: {$ref: "#/components/schemas/Blocks"}
        tokens: {type: integer, minimum: 0, description: "One past the last token. An offer needs it; a pull without it goes up to the offer's."}
        skip_tokens: {$ref: "#/components/schemas/SkipTokens"}
        first_block: {$ref: "#/components/schemas/FirstBlock"}
    Offer:
      type: object
      additionalProperties: false
      required: [id]
      anyOf: &offerForms [{required: [blocks, tokens]}, {required: [groups]}, {required: [open]}]
      properties: &offerFields
        id: {$ref: "#/components/schemas/ID"}
        blocks: {$ref: "#/components/schemas/Blocks"}
        tokens: {type: integer, minimum: 0, description: One past the last token offered.}
        skip_tokens: {$ref: "#/components/schemas/SkipTokens"}
        first_block: {$ref: "#/components/schemas/FirstBlock"}
        groups: {$ref: "#/components/schemas/Groups"}
        key: {$ref: "#/components/schemas/Key"}
        open: {type: boolean, description: The offer will grow.}
        part_of: {type: string, description: "Another offer's id. While that one is live, this one's lease does not run out. A PUT ignores it."}
        note: {$ref: "#/components/schemas/Note"}
    Extension:
      type: object
      additionalProperties: false
      anyOf: *offerForms
      properties: *offerFields
    OfferWait:
      type: integer
      minimum: 0
      format: int64
      maximum: 2592000000
      description: How many milliseconds a ticket without an incarnation waits for its offer. 0 means the stall time.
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
        offer_wait_ms: {$ref: "#/components/schemas/OfferWait"}
        part_of: {type: string, description: "Another request's id. While that one is live, a drain lets this one in."}
        note: {$ref: "#/components/schemas/Note"}
    Note:
      description: Up to 4,096 bytes for the other side's engine, which gets them in its event.
      type: string
      maxLength: 4096
    Watch:
      type: object
      additionalProperties: false
      required: [id, hold]
      properties:
        id: {$ref: "#/components/schemas/ID"}
        hold: {$ref: "#/components/schemas/ID"}
    Pull:
      type: object
      additionalProperties: false
      required: [id, tickets]
      anyOf: [{required: [blocks]}, {required: [groups]}]
      properties:
        id: {$ref: "#/components/schemas/ID"}
        tickets: {$ref: "#/components/schemas/Tickets"}
        blocks: {$ref: "#/components/schemas/Blocks"}
        tokens: {type: integer, minimum: 0, description: "One past the last token pulled. Without it, the offer's."}
        skip_tokens: {$ref: "#/components/schemas/SkipTokens"}
        groups: {$ref: "#/components/schemas/Groups"}
        timeout_ms: {$ref: "#/components/schemas/Timeout"}
        offer_wait_ms: {$ref: "#/components/schemas/OfferWait"}
        part_of: {type: string, description: "Another request's id. While that one is live, a drain lets this one in."}
        note: {$ref: "#/components/schemas/Note"}
    Requests:
      type: object
      required: [requests]
      properties:
        requests: {type: array, items: {$ref: "#/components/schemas/Request"}}
    Request:
      type: object
      required: [id, op, age_ms, phase, peers, bytes]
      properties:
        id: {$ref: "#/components/schemas/ID"}
        op: {type: string, enum: [offer, hold, pull, watch]}
        age_ms: {type: integer, format: int64}
        phase: {type: string, description: operating.md lists the phases. More may be added.}
        peers: {type: array, items: {type: string}, description: "The producers' addresses or, for an offer, its consumers' names."}
        transport: {type: string}
        bytes: {type: integer, format: int64, description: "What has landed or, for an offer, been confirmed."}
        total_bytes: {type: integer, format: int64, description: "What a pull has to move, once that is known."}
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
        op: {type: string, enum: [offer, pull, watch]}
        status: {type: string, enum: [ok, failed]}
        code: {type: string, description: Why it failed. Treat an unknown code as any other failure.}
        cause: {type: string, description: The same as a sentence for people.}
        transport: {type: string, description: "What carried a pull, with commas between several."}
        bytes: {type: integer, format: int64, description: What a pull that ended ok wrote.}
        invalid_blocks: {type: array, items: {type: integer}, description: The blocks that a failed pull was to write.}
        invalid_groups:
          description: The same for each group, if the pull named groups.
          type: object
          additionalProperties: {type: array, items: {type: integer}}
        peers: {type: array, items: {type: string}, description: The addresses of a pull's producers.}
        ms: {$ref: "#/components/schemas/Times"}
        note: {$ref: "#/components/schemas/Note"}
    Times:
      description: Where a pull's time went, in milliseconds from its call.
      type: object
      required: [wait, read, confirm, total]
      properties:
        wait: {type: number, description: Until its first read.}
        read: {type: number, description: From then until its last read had stopped.}
        confirm: {type: number, description: "The rest: checksums and the producers' answers."}
        total: {type: number}
    Status:
      type: object
      required: [name, incarnation, address, arena_bytes, groups, huge_pages, draining, features, transports, peers, live]
      properties:
        name: {type: string}
        incarnation: {type: string}
        address: {type: string, description: The address in this host's tickets.}
        arena_bytes: {type: integer, format: int64}
        groups: {type: array, items: {$ref: "#/components/schemas/GroupStatus"}}
        huge_pages: {type: boolean}
        huge_pages_detail: {type: string, description: Why the arena is on small pages.}
        engine: {type: string, description: The attached engine's name.}
        warnings: {type: array, items: {type: string}, description: "Addresses that other machines cannot use, a recent lack of descriptors, a refused reload."}
        draining: {type: boolean}
        features: {type: array, items: {type: string}}
        transports: {type: array, items: {$ref: "#/components/schemas/TransportStatus"}}
        peers: {type: array, items: {$ref: "#/components/schemas/PeerStatus"}}
        live: {$ref: "#/components/schemas/Live"}
    GroupStatus:
      description: Where a group lies in the arena. A cache without groups has one, named kv.
      type: object
      required: [name, offset, bytes]
      properties:
        name: {type: string}
        offset: {type: integer, format: int64}
        bytes: {type: integer, format: int64}
    TransportStatus:
      type: object
      required: [name, state, pid, restarts, version, detail]
      properties:
        name: {type: string}
        state: {type: string, enum: [starting, ready, down]}
        pid: {type: integer, description: 0 unless the plugin is ready.}
        restarts: {type: integer}
        version: {type: string}
        local_only: {type: boolean, description: The plugin does not reach other machines.}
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
