FROM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/ ./cmd/postrider ./cmd/helpdesk && mkdir -p /empty

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build --chown=65534:65534 /empty /tmp
COPY --from=build /out/ /usr/local/bin/
ENV PATH=/usr/local/bin
USER 65534:65534
CMD ["postrider", "--help"]
