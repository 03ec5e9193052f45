// Package reporting is the read side of an example help desk. Copy it: it uses
// only Postrider's public API, and runs on PostgreSQL and SQLite.
//
// It declares its own types for the ticket events, with just the fields that it
// needs, and [Handlers] folds them into two tables: a [Summary] of each ticket,
// and the totals of each [Day], which tickets share. The consumer deduplicates
// and orders the events, so the handlers are plain assignments.
//
// [Config] describes that consumer. [Reports] holds it and the queries,
// and [NewHandler] serves the queries as JSON over HTTP.
package reporting
