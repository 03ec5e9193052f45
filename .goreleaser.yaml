# A release is a tag: `goreleaser release --clean`. Add --snapshot to build into dist/ and publish nothing.
# --version prints the tag, which Go stamps into the programs.
version: 2
project_name: postrider

builds:
  - &program
    id: postrider
    main: ./cmd/postrider
    binary: postrider
    env: [CGO_ENABLED=0]
    flags: [-trimpath, -buildvcs=true]
    ldflags: [-s -w]
    mod_timestamp: '{{ .CommitTimestamp }}'
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]
  - <<: *program
    id: helpdesk
    main: ./cmd/helpdesk
    binary: helpdesk

archives:
  - formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    files: [LICENSE, README.md, CHANGELOG.md, docs/*.md, docs/*.yaml]

changelog:
  disable: true # CHANGELOG.md takes its place

release:
  draft: true
