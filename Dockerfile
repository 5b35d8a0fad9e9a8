# kvhaul and its shm and tcp plugins, in an image with nothing else: docker build -t kvhaul .
# The nixl plugin needs NIXL's libraries, so for RDMA copy `make build`'s programs into an image that has them.
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/ ./cmd/kvhaul ./cmd/kvhaul-plugin-shm ./cmd/kvhaul-plugin-tcp

FROM scratch
COPY --from=build /out/ /usr/local/bin/
ENV PATH=/usr/local/bin
USER 1000:1000
ENTRYPOINT ["/usr/local/bin/kvhaul"]
CMD ["serve", "--config", "/etc/kvhaul/kvhaul.yaml"]
