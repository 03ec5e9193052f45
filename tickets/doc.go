// Package tickets is the command side of an example help desk. Copy it: it uses
// only Postrider's public API, and runs on PostgreSQL and SQLite.
//
// A [Ticket] refuses illegal transitions and records an event for each legal
// one. The [Repository] stores the ticket's row and appends those events in one
// transaction. [NewHandler] serves the commands as JSON over HTTP.
//
//	open ─Start→ in_progress ─Resolve→ resolved ─Close→ closed
//	  ↑                                    │               │
//	  └───────────────Reopen───────────────┴───────────────┘
//
// Package reporting is the read side. It shares no Go type with this package.
package tickets
