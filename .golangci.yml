version: "2"
run:
  timeout: 20m
formatters:
  enable: [gofmt]
linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, misspell, nolintlint, rowserrcheck, sqlclosecheck, unconvert, revive]
  exclusions:
    presets: [std-error-handling]
  settings:
    errcheck:
      exclude-functions: ['(*database/sql.Tx).Rollback']
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
    # The import table of docs/architecture.md.
    depguard:
      rules:
        outbox:
          files: ['${base-path}/outbox/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/relay
            - pkg: github.com/postrider/postrider/consumer
            - pkg: github.com/postrider/postrider/transport
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
        relay:
          files: ['${base-path}/relay/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/consumer
            - pkg: github.com/postrider/postrider/transport
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
        consumer:
          files: ['${base-path}/consumer/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/relay
            - pkg: github.com/postrider/postrider/transport
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
        transport:
          files: ['${base-path}/transport/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/relay
            - pkg: github.com/postrider/postrider/consumer
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
        contracttest:
          files: ['${base-path}/contracttest/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/transport
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
        admin:
          files: ['${base-path}/admin/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
        tickets:
          files: ['${base-path}/tickets/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/transport
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
            - pkg: github.com/postrider/postrider/internal
        reporting:
          files: ['${base-path}/reporting/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/transport
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/admin
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/cmd
            - pkg: github.com/postrider/postrider/bench
            - pkg: github.com/postrider/postrider/internal
        examples:
          files: ['${base-path}/examples/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/internal
        postrider:
          files: ['${base-path}/cmd/postrider/**', '!$test']
          deny:
            - pkg: github.com/postrider/postrider/contracttest
            - pkg: github.com/postrider/postrider/tickets
            - pkg: github.com/postrider/postrider/reporting
            - pkg: github.com/postrider/postrider/bench
        light-core:
          files: ['${base-path}/outbox/*.go', '${base-path}/relay/*.go', '${base-path}/consumer/*.go', '!$test']
          deny:
            - pkg: modernc.org/sqlite
            - pkg: github.com/spf13
            - pkg: github.com/ThreeDotsLabs
            - pkg: github.com/twmb
            - pkg: github.com/nats-io
            - pkg: github.com/rabbitmq
            - pkg: github.com/postrider/postrider/outbox/connect
